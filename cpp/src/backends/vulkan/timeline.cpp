#include "backends/vulkan/timeline.h"

#include <array>
#include <atomic>
#include <mutex>
#include <shared_mutex>

namespace cascadekv::vulkan {
namespace {

class SemaphoreTimeline final : public Timeline {
 public:
  explicit SemaphoreTimeline(const Driver& driver) : driver_(driver) {
    const VkSemaphoreTypeCreateInfo counting{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                             .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
    const VkSemaphoreCreateInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &counting};
    check(driver.vkCreateSemaphore(driver.device, &info, nullptr, &semaphore_), "create a semaphore");
  }

  VkResult submit(VkQueue queue, VkCommandBuffer commands, uint64_t number) override {
    const VkTimelineSemaphoreSubmitInfo signal{.sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                               .signalSemaphoreValueCount = 1,
                                               .pSignalSemaphoreValues = &number};
    const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                            .pNext = &signal,
                            .commandBufferCount = 1,
                            .pCommandBuffers = &commands,
                            .signalSemaphoreCount = 1,
                            .pSignalSemaphores = &semaphore_};
    return driver_.vkQueueSubmit(queue, 1, &info, VK_NULL_HANDLE);
  }

  VkResult count_finished(uint64_t& count) override {
    return driver_.vkGetSemaphoreCounterValue(driver_.device, semaphore_, &count);
  }

  VkResult wait(uint64_t number) override {
    const VkSemaphoreWaitInfo info{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                   .semaphoreCount = 1,
                                   .pSemaphores = &semaphore_,
                                   .pValues = &number};
    return driver_.vkWaitSemaphores(driver_.device, &info, UINT64_MAX);
  }

 private:
  const Driver& driver_;
  VkSemaphore semaphore_ = VK_NULL_HANDLE;
};

class FenceTimeline final : public Timeline {
 public:
  explicit FenceTimeline(const Driver& driver) : driver_(driver) {
    const VkFenceCreateInfo info{VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    for (Slot& slot : slots_)
      check(driver.vkCreateFence(driver.device, &info, nullptr, &slot.fence), "create a fence");
  }

  VkResult submit(VkQueue queue, VkCommandBuffer commands, uint64_t number) override {
    Slot& slot = slots_[number % kMaxInFlight];
    const std::scoped_lock lock(slot.mutex);
    slot.number = 0;  // If this fails, nobody may wait for the fence.
    const VkSubmitInfo info{
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands};
    VkResult result = driver_.vkResetFences(driver_.device, 1, &slot.fence);
    if (result == VK_SUCCESS) result = driver_.vkQueueSubmit(queue, 1, &info, slot.fence);
    if (result == VK_SUCCESS) slot.number = number;
    return result;
  }

  VkResult count_finished(uint64_t& count) override {
    VkResult result = VK_SUCCESS;
    for (count = known_finished_; (result = status_of(count + 1)) == VK_SUCCESS;) ++count;
    known_finished_ = count;
    return result == VK_NOT_READY ? VK_SUCCESS : result;
  }

  VkResult wait(uint64_t number) override {
    Slot& slot = slots_[number % kMaxInFlight];
    const std::shared_lock lock(slot.mutex);
    if (number == 0 || slot.number != number) return VK_SUCCESS;
    return driver_.vkWaitForFences(driver_.device, 1, &slot.fence, VK_TRUE, UINT64_MAX);
  }

 private:
  /// A submission takes a slot only once the one that had it has finished.
  struct Slot {
    std::shared_mutex mutex;  // Keeps the fence from being reset under a thread that waits for it.
    VkFence fence = VK_NULL_HANDLE;
    uint64_t number = 0;
  };

  VkResult status_of(uint64_t number) {
    Slot& slot = slots_[number % kMaxInFlight];
    const std::shared_lock lock(slot.mutex);
    if (slot.number == number) return driver_.vkGetFenceStatus(driver_.device, slot.fence);
    return slot.number > number ? VK_SUCCESS : VK_NOT_READY;
  }

  const Driver& driver_;
  std::array<Slot, kMaxInFlight> slots_;
  std::atomic<uint64_t> known_finished_ = 0;  // Where counting starts. It may lag.
};

}  // namespace

std::unique_ptr<Timeline> Timeline::create(const PhysicalDevice& physical, const Driver& driver) {
  if (physical.has_timeline_semaphores) return std::make_unique<SemaphoreTimeline>(driver);
  return std::make_unique<FenceTimeline>(driver);
}

}  // namespace cascadekv::vulkan
