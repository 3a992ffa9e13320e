// What a device must provide. Arguments arrive validated, and never describe empty work.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>

#include "cascadekv/allocator.h"
#include "cascadekv/description.h"
#include "cascadekv/device.h"
#include "contract/arguments.h"
#include "contract/backward.h"
#include "contract/deferred_error.h"
#include "contract/machine_model.h"
#include "contract/schedule.h"

namespace cascadekv {

/// Page ids [requests, columns], and lengths [requests].
struct BlockTableView {
  IndexView pages;
  IndexView lengths;
  int32_t requests;
  int32_t columns;
  int64_t row_stride;  ///< At least `columns`.
};

/// Plans from a table in host memory. It may run on a driver's thread, so it does not throw, call the device
/// or take a lock that is held during such a call.
using LatePlanner = std::function<Schedule(const BlockTableView&)>;

/// The device side of one plan: its kernels and its copy of the schedule. Plans share their workspace.
/// Calls come one at a time and must take effect in that order, whatever their streams.
/// It may be destroyed while its work is queued.
class Executor {
 public:
  virtual ~Executor() = default;

  [[nodiscard]] virtual MachineModel model() const = 0;
  /// Replaces the schedule. If it throws, the old one still runs.
  virtual void load(Schedule schedule, Stream stream) = 0;
  /// Replaces the schedule by what `plan` makes of the table once `stream` has written it. Only after
  /// `reserve`, and with schedules that fit in `room`, which differs from the reserved one by fewer pages.
  /// The default suits a device whose memory is the host's, and whose work is done when a call returns.
  virtual void queue_load(const BlockTableView& table, const ScheduleSize& /*room*/, const LatePlanner& plan,
                          Stream stream) {
    load(plan(table), stream);
  }
  virtual void wait_for_load() const {}
  /// Runs the schedule's items and then its merges. It may have none of either. A device that frameworks also
  /// use borrows its workspace from `allocator`, unless that is null.
  virtual void attend(const AttendArguments& arguments, Stream stream, Allocator* allocator) = 0;
  /// What the last attend took or, before one, the family planned for.
  [[nodiscard]] virtual KernelChoice kernel() const = 0;

  // Only a device that can capture calls in a graph needs these two.
  /// Comes before the first load, and promises that every schedule will fit in `room`. A captured attend
  /// then runs whichever schedule was loaded last. Returns whether the device has a use for the promise.
  virtual bool reserve(const ScheduleSize& /*room*/) { return false; }
  /// Whether the last attend went into a graph.
  [[nodiscard]] virtual bool was_captured() const { return false; }
};

/// The device's copy of a tree's tokens, and the kernels of its backward pass. The rules of Executor hold.
class BackwardExecutor {
 public:
  virtual ~BackwardExecutor() = default;

  virtual KernelChoice run(const BackwardArguments& arguments, Stream stream, Allocator* allocator) = 0;
};

/// One device. Every method may be called from any thread.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual DeviceInfo info() const = 0;

  virtual std::unique_ptr<Executor> create_executor(const Heads& heads) = 0;
  /// Null if the device has no backward pass.
  virtual std::unique_ptr<BackwardExecutor> create_backward(std::span<const TreeToken> /*tokens*/) {
    return nullptr;
  }
  virtual void merge(const MergeArguments& arguments, Stream stream) = 0;
  virtual void merge_pair(const MergePairArguments& arguments, Stream stream) = 0;
  virtual void append(const AppendArguments& arguments, Stream stream) = 0;
  virtual void copy_pages(const PageCopyArguments& arguments, Stream stream) = 0;
  /// A slot outside the cache that an append kernel has met since the last call of this. It never waits, and
  /// costs no more than a read of host memory.
  virtual std::optional<int64_t> take_bad_slot() { return std::nullopt; }
  /// What a queued update has met.
  [[nodiscard]] DeferredError& deferred_error() { return deferred_error_; }

  /// Aligned to 64 bytes or more, and safe to release while work on it is queued.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  /// From the host to this device. Comes after all queued work, and has read `source` when it returns.
  virtual void copy(void* destination, const void* source, std::size_t bytes) = 0;
  /// From this device to the host. Returns when done. By default, `copy` tells the way from the addresses.
  virtual void copy_to_host(void* destination, const void* source, std::size_t bytes) {
    copy(destination, source, bytes);
  }
  virtual void synchronize(Stream stream) = 0;
  virtual void order_streams(Stream earlier, Stream later) = 0;
  virtual bool is_capturing(Stream /*stream*/) { return false; }

  // Only a device with addresses of its own, which no framework knows, needs these two.
  /// The device's address for host memory, valid while it is held. Null if the memory is better copied.
  virtual std::shared_ptr<void> import_host(void* /*host*/, std::size_t /*bytes*/) { return nullptr; }
  /// The host's address for memory from `allocate`, or null if the host cannot see it.
  virtual void* host_address(const void* /*memory*/) { return nullptr; }

 private:
  DeferredError deferred_error_;
};

}  // namespace cascadekv
