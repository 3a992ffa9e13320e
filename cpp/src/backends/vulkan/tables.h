// Host arrays laid end to end, so that one upload carries them all.
#pragma once

#include <bit>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "contract/common.h"

namespace cascadekv::vulkan {

class Tables {
 public:
  /// Returns the offset of the entries in bytes.
  size_t add(const auto& entries) {
    const size_t offset = bytes_.size();
    const std::span<const std::byte> added = std::as_bytes(std::span(entries));
    bytes_.insert(bytes_.end(), added.begin(), added.end());
    bytes_.resize(round_up(bytes_.size(), kAlignment));
    return offset;
  }
  [[nodiscard]] const std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] size_t size() const { return bytes_.size(); }

 private:
  static constexpr size_t kAlignment = 256;

  std::vector<std::byte> bytes_;
};

/// The device address that lies `offset` bytes into device memory.
template <typename Entry>
Entry* address_at(const std::shared_ptr<void>& memory, size_t offset) {
  return std::bit_cast<Entry*>(std::bit_cast<std::uint64_t>(memory.get()) + offset);
}

}  // namespace cascadekv::vulkan
