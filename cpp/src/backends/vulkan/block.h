// One allocation of the driver's, with a buffer over all of it.
#pragma once

#include <cstddef>
#include <memory>

#include "backends/vulkan/card.h"

namespace cascadekv::vulkan {

enum class Use : std::uint8_t {
  arrays,     ///< The device's own memory. The host sees it too if the two share their memory.
  staging,    ///< Host memory, on the way to or from the device.
  arguments,  ///< Written by the host and read by shaders.
};

/// It must outlive the work that uses it.
class Block {
 public:
  Block(const Card& card, const Driver& driver, Use use, size_t bytes);
  /// Over host memory that is aligned as the card asks. Null if the driver refuses it.
  static std::unique_ptr<Block> import_host(const Card& card, const Driver& driver, void* host, size_t bytes);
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
  VkResult back_with(uint32_t memory_type, size_t bytes, const void* extension);

  const Driver& driver_;
  size_t bytes_;
  VkBuffer buffer_ = VK_NULL_HANDLE;
  VkDeviceMemory memory_ = VK_NULL_HANDLE;
  uint64_t address_ = 0;
  std::byte* mapped_ = nullptr;
};

/// A place in a block.
struct Spot {
  const Block* block;
  size_t offset;

  [[nodiscard]] std::byte* mapped() const {
    return block->mapped() == nullptr ? nullptr : block->mapped() + offset;
  }
};

}  // namespace cascadekv::vulkan
