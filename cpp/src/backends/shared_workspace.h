// Scratch memory for plans whose runs never overlap in time, so that one block serves them all.
#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <memory>

namespace cascadekv {

/// The plans own the block, and this only finds it. It is not thread-safe.
class SharedWorkspace {
 public:
  struct Lease {
    std::shared_ptr<void> memory;  ///< To hold during one run.
    /// For the plan to hold between runs. It is null if the plan needs under half of the block, so that a
    /// small plan never keeps a large block alive.
    std::shared_ptr<void> retained;
  };

  /// Returns at least `bytes` of memory, from allocate(bytes) if the block is gone or too small.
  template <typename Allocate>
  Lease lease(std::size_t bytes, Allocate allocate) {
    if (bytes == 0) return {};
    std::shared_ptr<void> memory = block_.lock();
    if (!memory || bytes_ < bytes) {
      // Plans grow step by step, so a block that replaces another is at least half as large again.
      std::size_t size = memory ? std::max(bytes, bytes_ + bytes_ / 2) : bytes;
      try {
        memory = allocate(size);
      } catch (const std::exception&) {
        if (size == bytes) throw;
        memory = allocate(size = bytes);
      }
      block_ = memory;
      bytes_ = size;
    }
    return {memory, bytes >= bytes_ / 2 ? memory : nullptr};
  }

 private:
  std::weak_ptr<void> block_;
  std::size_t bytes_ = 0;
};

}  // namespace cascadekv
