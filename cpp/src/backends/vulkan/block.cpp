#include "backends/vulkan/block.h"

#include <span>

#include "cascadekv/errors.h"
#include "contract/common.h"
#include "contract/text.h"

namespace cascadekv::vulkan {
namespace {

constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags kMapped =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr VkMemoryPropertyFlags kCached = kMapped | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
constexpr auto kHostHandle = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;

/// Best first.
std::vector<VkMemoryPropertyFlags> preferred_properties(const PhysicalDevice& physical, MemoryUse use) {
  if (use == MemoryUse::staging) return {kCached, kMapped};
  if (use == MemoryUse::uniforms) return {kLocal | kMapped, kMapped};
  if (physical.is_discrete()) return {kLocal};
  return {kLocal | kCached, kLocal | kMapped, kLocal};
}

/// Drivers list faster types with fewer properties first.
std::optional<uint32_t> first_type(const PhysicalDevice& physical, uint32_t allowed,
                                   VkMemoryPropertyFlags wanted) {
  for (uint32_t type = 0; type < physical.memory.memoryTypeCount; ++type) {
    if ((allowed >> type & 1U) != 0 && (physical.memory.memoryTypes[type].propertyFlags & wanted) == wanted)
      return type;
  }
  return std::nullopt;
}

}  // namespace

Block::Block(const Driver& driver, size_t bytes, const void* buffer_extension)
    : driver_(driver), bytes_(bytes) {
  const VkBufferCreateInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                .pNext = buffer_extension,
                                .size = round_up(bytes, sizeof(uint32_t)),  // A shader may touch whole words.
                                .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                         VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT |
                                         VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                         VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
  check(driver.vkCreateBuffer(driver.device, &info, nullptr, &buffer_), text("allocate ", bytes, " bytes"));
}

Block::Block(const PhysicalDevice& physical, const Driver& driver, MemoryUse use, size_t bytes)
    : Block(driver, bytes, nullptr) {
  const VkMemoryRequirements required = requirements();
  VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  for (const VkMemoryPropertyFlags wanted : preferred_properties(physical, use)) {
    const std::optional<uint32_t> type = first_type(physical, required.memoryTypeBits, wanted);
    if (!type ||
        required.size > physical.memory.memoryHeaps[physical.memory.memoryTypes[*type].heapIndex].size)
      continue;
    result = allocate_and_bind(*type, required.size, nullptr);
    if (memory_ == VK_NULL_HANDLE) continue;
    if (result == VK_SUCCESS && (wanted & kMapped) != 0) {
      result =
          driver.vkMapMemory(driver.device, memory_, 0, VK_WHOLE_SIZE, 0, reinterpret_cast<void**>(&mapped_));
    }
    break;
  }
  check(result, text("allocate ", bytes, " bytes"));
}

std::unique_ptr<Block> Block::import_host(const PhysicalDevice& physical, const Driver& driver, void* host,
                                          size_t bytes) {
  VkMemoryHostPointerPropertiesEXT offered{VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  if (driver.vkGetMemoryHostPointerPropertiesEXT(driver.device, kHostHandle, host, &offered) != VK_SUCCESS) {
    return nullptr;
  }
  const VkExternalMemoryBufferCreateInfo external{
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = kHostHandle};
  std::unique_ptr<Block> block(new Block(driver, bytes, &external));
  const VkMemoryRequirements required = block->requirements();
  const std::optional<uint32_t> type =
      first_type(physical, required.memoryTypeBits & offered.memoryTypeBits, kMapped);
  const VkImportMemoryHostPointerInfoEXT source{
      .sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
      .handleType = kHostHandle,
      .pHostPointer = host};
  if (!type || required.size > bytes || block->allocate_and_bind(*type, bytes, &source) != VK_SUCCESS)
    return nullptr;
  return block;
}

Block::~Block() {
  driver_.vkDestroyBuffer(driver_.device, buffer_, nullptr);
  driver_.vkFreeMemory(driver_.device, memory_, nullptr);
}

VkMemoryRequirements Block::requirements() const {
  VkMemoryRequirements required{};
  driver_.vkGetBufferMemoryRequirements(driver_.device, buffer_, &required);
  return required;
}

VkResult Block::allocate_and_bind(uint32_t memory_type, size_t bytes, const void* extension) {
  const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                        .pNext = extension,
                                        .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, bytes, memory_type};
  VkDeviceMemory memory = VK_NULL_HANDLE;
  VkResult result = driver_.vkAllocateMemory(driver_.device, &info, nullptr, &memory);
  if (result != VK_SUCCESS) return result;
  memory_ = memory;
  result = driver_.vkBindBufferMemory(driver_.device, buffer_, memory_, 0);
  if (result != VK_SUCCESS) return result;
  const VkBufferDeviceAddressInfo query{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                        .buffer = buffer_};
  address_ = driver_.vkGetBufferDeviceAddress(driver_.device, &query);
  return VK_SUCCESS;
}

}  // namespace cascadekv::vulkan
