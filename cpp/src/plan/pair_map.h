// A hash map from pairs of 32-bit integers to indices. It is a planning hot spot, so it allocates once.
#pragma once

#include <bit>
#include <vector>

#include "plan/page_trie.h"

namespace cascadekv::planner {

/// Open addressing, at most half full. No pair may be (-1, -1).
class PairMap {
 public:
  explicit PairMap(size_t most_entries)
      : slots_(std::bit_ceil(2 * most_entries + 2)),
        shift_(std::countl_zero(std::uint64_t{slots_.size() - 1})) {}

  /// Null if it is absent.
  int32_t* find(int32_t first, int32_t second) {
    Slot& slot = slot_for(key_of(first, second));
    return slot.key == kEmpty ? nullptr : &slot.value;
  }

  /// A new entry is kNone.
  int32_t& find_or_add(int32_t first, int32_t second) {
    const std::uint64_t key = key_of(first, second);
    Slot& slot = slot_for(key);
    slot.key = key;
    return slot.value;
  }

 private:
  static constexpr std::uint64_t kEmpty = ~std::uint64_t{0};
  static constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;

  struct Slot {
    std::uint64_t key = kEmpty;
    int32_t value = kNone;
  };

  static std::uint64_t key_of(int32_t first, int32_t second) {
    return static_cast<std::uint64_t>(first) << 32U | static_cast<std::uint32_t>(second);
  }

  Slot& slot_for(std::uint64_t key) {
    size_t index = key * kGoldenRatio >> shift_;
    while (slots_[index].key != key && slots_[index].key != kEmpty) index = (index + 1) & (slots_.size() - 1);
    return slots_[index];
  }

  std::vector<Slot> slots_;
  int shift_;
};

}  // namespace cascadekv::planner
