// One VkDeviceMemory allocation, with a buffer over all of it.
#pragma once

#include <cstddef>
#include <memory>

#include "backends/vulkan/physical_device.h"

namespace cascadekv::vulkan {

enum class MemoryUse : std::uint8_t {
  arrays,    ///< The device's own memory. The host sees it too if the two share their memory.
  staging,   ///< Host memory, on the way to or from the device.
  uniforms,  ///< Written by the host and read by shaders.
};

/// It must outlive the work that uses it.
class Block {
 public:
  Block(const PhysicalDevice& physical, const Driver& driver, MemoryUse use, size_t bytes);
  /// Over host memory that is aligned to import_alignment. Null if the driver refuses it.
  static std::unique_ptr<Block> import_host(const PhysicalDevice& physical, const Driver& driver, void* host,
                                            size_t bytes);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  [[nodiscard]] VkBuffer buffer() const { return buffer_; }
  [[nodiscard]] uint64_t address() const { return address_; }
  [[nodiscard]] size_t bytes() const { return bytes_; }
  /// Null if the host cannot see it.
  [[nodiscard]] std::byte* mapped() const { return mapped_; }

 private:
  Block(const Driver& driver, size_t bytes, const void* buffer_extension);
  [[nodiscard]] VkMemoryRequirements requirements() const;
  VkResult allocate_and_bind(uint32_t memory_type, size_t bytes, const void* extension);

  const Driver& driver_;
  size_t bytes_;
  VkBuffer buffer_ = VK_NULL_HANDLE;
  VkDeviceMemory memory_ = VK_NULL_HANDLE;
  uint64_t address_ = 0;
  std::byte* mapped_ = nullptr;
};

struct BufferOffset {
  const Block* block;
  size_t offset;

  [[nodiscard]] std::byte* mapped() const {
    return block->mapped() == nullptr ? nullptr : block->mapped() + offset;
  }
};

}  // namespace cascadekv::vulkan
