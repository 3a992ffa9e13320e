// The count of a queue's finished submissions. A timeline semaphore keeps it, or without those a ring of
// fences.
#pragma once

#include <memory>

#include "backends/vulkan/physical_device.h"

namespace cascadekv::vulkan {

/// Submissions are numbered from 1. One thread at a time may submit, while any others ask or wait.
class Timeline {
 public:
  /// The most that may be unfinished.
  static constexpr size_t kMaxInFlight = 16;

  static std::unique_ptr<Timeline> create(const PhysicalDevice& physical, const Driver& driver);

  Timeline() = default;
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  virtual ~Timeline() = default;

  virtual VkResult submit(VkQueue queue, VkCommandBuffer commands, uint64_t number) = 0;
  virtual VkResult count_finished(uint64_t& count) = 0;
  /// For a submission that has been made, or for 0.
  virtual VkResult wait(uint64_t number) = 0;
};

}  // namespace cascadekv::vulkan
