#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace cascadekv::cpu {

inline constexpr std::size_t kCacheLine = 64;

/// Uninitialized, and aligned to a cache line.
inline std::shared_ptr<void> allocate(std::size_t bytes) {
  static constexpr std::align_val_t kAlignment{kCacheLine};
  return {::operator new(bytes, kAlignment), [](void* memory) { ::operator delete(memory, kAlignment); }};
}

}  // namespace cascadekv::cpu
