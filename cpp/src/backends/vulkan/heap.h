// A suballocator. The driver's allocations are slow and limited in number, so small requests share them.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "backends/vulkan/block.h"
#include "backends/vulkan/queue.h"

namespace cascadekv::vulkan {

/// Released memory is handed out again at once, even if queued work still uses it. That is safe because the
/// next owner's work runs later on the same queue.
class Heap {
 public:
  Heap(const PhysicalDevice& physical, const Driver& driver, Queue& queue, MemoryUse use)
      : physical_(physical), driver_(driver), queue_(queue), use_(use) {}

  /// The pointer is a device address.
  std::shared_ptr<void> allocate(size_t bytes);
  /// Throws ValueError unless the heap holds all of the bytes.
  BufferOffset find(const void* address, size_t bytes);
  /// Of the blocks that it allocates from.
  size_t reserved_bytes();

  /// The host's address for a device address, or null if the host cannot see the memory. Otherwise the whole
  /// allocation counts as exposed until it is released.
  std::byte* expose_to_host(const void* address);
  /// Takes any address, null included.
  bool is_exposed(const void* address);

 private:
  struct Slab {
    std::shared_ptr<Block> block;
    std::map<uint64_t, size_t> free_ranges;  ///< Sizes by address.

    [[nodiscard]] bool is_unused() const {
      return free_ranges.size() == 1 && free_ranges.begin()->second == block->bytes();
    }
  };

  struct Allocation {
    size_t bytes;
    bool is_exposed = false;
  };

  /// In falling order, so that lower_bound finds the entry that an address may lie in.
  template <typename Entry>
  using ByAddress = std::map<uint64_t, Entry, std::greater<>>;

  // These two need the lock.
  std::optional<uint64_t> take_free_range(size_t bytes);
  Allocation* allocation_at(const void* address);

  std::shared_ptr<Block> get_block(size_t bytes);
  void release(uint64_t address);

  const PhysicalDevice& physical_;
  const Driver& driver_;
  Queue& queue_;
  MemoryUse use_;
  std::mutex mutex_;
  ByAddress<Slab> slabs_;
  ByAddress<Allocation> allocations_;
  // Blocks that nothing is allocated from. The queue owns each until the work that used it is done.
  std::vector<std::weak_ptr<Block>> retired_;
  std::atomic<int> exposed_count_ = 0;
};

}  // namespace cascadekv::vulkan
