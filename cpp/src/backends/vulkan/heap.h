// Memory by device address. The driver's allocations are slow and few, so small requests share them.
#pragma once

#include <map>
#include <mutex>

#include "backends/vulkan/block.h"
#include "backends/vulkan/queue.h"

namespace cascadekv::vulkan {

/// Released memory is handed out again at once. That is safe while only the queue touches it, since all
/// queued work runs in order.
class Heap {
 public:
  Heap(const Card& card, const Driver& driver, Queue& queue, Use use)
      : card_(card), driver_(driver), queue_(queue), use_(use) {}

  /// The pointer is a device address.
  std::shared_ptr<void> allocate(size_t bytes);
  /// Throws ValueError unless the heap holds all of the bytes.
  Spot find(const void* address, size_t bytes);

 private:
  struct Slab {
    std::shared_ptr<Block> block;
    std::map<uint64_t, size_t> holes;  ///< Sizes by address.

    [[nodiscard]] bool is_unused() const {
      return holes.size() == 1 && holes.begin()->second == block->bytes();
    }
  };

  std::optional<uint64_t> fill_hole(size_t bytes);
  std::shared_ptr<Block> new_block(size_t bytes);
  void release(uint64_t address, size_t bytes);

  const Card& card_;
  const Driver& driver_;
  Queue& queue_;
  Use use_;
  std::mutex mutex_;
  std::map<uint64_t, Slab, std::greater<>> slabs_;  // By address, so lower_bound finds what holds one.
};

}  // namespace cascadekv::vulkan
