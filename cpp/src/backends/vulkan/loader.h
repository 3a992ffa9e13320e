// The Vulkan loader, which is opened on first use, and the functions taken from it.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <cstdint>
#include <string_view>
#include <vector>

namespace cascadekv::vulkan {

using std::size_t;
using std::uint32_t;
using std::uint64_t;

#define CASCADEKV_INSTANCE_FUNCTIONS(visit)                 \
  visit(vkCreateDevice);                                    \
  visit(vkEnumerateDeviceExtensionProperties);              \
  visit(vkEnumeratePhysicalDevices);                        \
  visit(vkGetDeviceProcAddr);                               \
  visit(vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR); \
  visit(vkGetPhysicalDeviceFeatures2);                      \
  visit(vkGetPhysicalDeviceMemoryProperties);               \
  visit(vkGetPhysicalDeviceProperties);                     \
  visit(vkGetPhysicalDeviceProperties2);                    \
  visit(vkGetPhysicalDeviceQueueFamilyProperties)

#define CASCADEKV_DEVICE_FUNCTIONS(visit)     \
  visit(vkAllocateCommandBuffers);            \
  visit(vkAllocateDescriptorSets);            \
  visit(vkAllocateMemory);                    \
  visit(vkBeginCommandBuffer);                \
  visit(vkBindBufferMemory);                  \
  visit(vkCmdBindDescriptorSets);             \
  visit(vkCmdBindPipeline);                   \
  visit(vkCmdCopyBuffer);                     \
  visit(vkCmdDispatch);                       \
  visit(vkCmdPipelineBarrier);                \
  visit(vkCmdPushConstants);                  \
  visit(vkCreateBuffer);                      \
  visit(vkCreateCommandPool);                 \
  visit(vkCreateComputePipelines);            \
  visit(vkCreateDescriptorPool);              \
  visit(vkCreateDescriptorSetLayout);         \
  visit(vkCreateFence);                       \
  visit(vkCreatePipelineLayout);              \
  visit(vkCreateSemaphore);                   \
  visit(vkCreateShaderModule);                \
  visit(vkDestroyBuffer);                     \
  visit(vkDestroyShaderModule);               \
  visit(vkEndCommandBuffer);                  \
  visit(vkFreeMemory);                        \
  visit(vkGetBufferDeviceAddress);            \
  visit(vkGetBufferMemoryRequirements);       \
  visit(vkGetDeviceQueue);                    \
  visit(vkGetFenceStatus);                    \
  visit(vkGetMemoryHostPointerPropertiesEXT); \
  visit(vkGetSemaphoreCounterValue);          \
  visit(vkMapMemory);                         \
  visit(vkQueueSubmit);                       \
  visit(vkResetFences);                       \
  visit(vkUpdateDescriptorSets);              \
  visit(vkWaitForFences);                     \
  visit(vkWaitSemaphores)

#define CASCADEKV_DECLARE_FUNCTION(name) PFN_##name name = nullptr

/// A function of an extension that is absent is null.
struct Instance {
  VkInstance handle = nullptr;
  /// CASCADEKV_VULKAN_BASELINE=1 asks for Vulkan 1.1, and treats every device as the least that can be used.
  bool is_baseline = false;
  CASCADEKV_INSTANCE_FUNCTIONS(CASCADEKV_DECLARE_FUNCTION);
};

/// A logical device and its functions. It lasts as long as the process.
struct Driver {
  explicit Driver(VkDevice opened);

  VkDevice device;
  CASCADEKV_DEVICE_FUNCTIONS(CASCADEKV_DECLARE_FUNCTION);
};

/// Throws DeviceError if there is no loader or no driver.
const Instance& instance();

/// Whether this process is a fork of one that had opened the loader. The drivers' threads are then gone.
bool is_forked();
void check_not_forked();

/// Throws MemoryError or DeviceError, saying that Vulkan could not do `action`.
void check(VkResult result, std::string_view action);

/// Vulkan's two-call enumeration: list(&count, nullptr), and then list(&count, items).
template <typename Item, typename List>
std::vector<Item> enumerate(List list, const Item& blank = {}) {
  uint32_t count = 0;
  list(&count, nullptr);
  std::vector<Item> items(count, blank);
  list(&count, items.data());
  items.resize(count);
  return items;
}

/// Puts a structure into the pNext chain of another.
template <typename Head, typename Link>
void chain(Head& head, Link& link) {
  link.pNext = const_cast<void*>(static_cast<const void*>(head.pNext));
  head.pNext = &link;
}

}  // namespace cascadekv::vulkan
