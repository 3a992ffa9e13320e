// An open device: its queue and memory, and copies between it and the host.
#pragma once

#include <atomic>
#include <initializer_list>
#include <mutex>
#include <optional>

#include "backends/shared_workspace.h"
#include "backends/vulkan/heap.h"

namespace cascadekv::vulkan {

/// Never destroyed, since arrays and plans may last until the process ends.
class Gpu {
 public:
  explicit Gpu(const PhysicalDevice& opened);

  /// Has read `source` when it returns, but waits for the device only if there is much to copy.
  void upload(void* destination, const void* source, size_t bytes);
  void download(void* destination, const void* source, size_t bytes);
  /// As Backend::import_host. Releasing the memory waits for the device.
  std::shared_ptr<void> import_host(void* host, size_t bytes);
  /// Follows every call, with the arrays that it uses. The host may read or write an exposed array at any
  /// time after the call returns, so then the call must be done.
  void wait_if_exposed(std::initializer_list<const void*> arrays);

  /// Runs take turns on the one queue, so all plans share a workspace.
  SharedWorkspace::Lease lease_workspace(size_t bytes);

  /// The device address at which the append shader reports a slot outside the cache.
  [[nodiscard]] int64_t* bad_slot_address() const;
  /// As Backend::take_bad_slot.
  std::optional<int64_t> take_bad_slot();

  const PhysicalDevice& physical;
  Driver driver;
  Pipelines pipelines;
  Queue queue;
  Heap memory;

 private:
  [[nodiscard]] std::atomic_ref<int64_t> bad_slot() const;

  Heap staging_;
  Block bad_slot_;
  std::mutex workspace_mutex_;
  SharedWorkspace workspace_;
};

}  // namespace cascadekv::vulkan
