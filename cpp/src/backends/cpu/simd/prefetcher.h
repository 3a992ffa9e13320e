// Hands a wide task its blocks of keys, and prefetches what it will touch next: the following block of K and
// V, or after the last block its output rows. Each tick() prefetches a little, between pieces of arithmetic.
#pragma once

#include "backends/cpu/simd/vector_math.h"

namespace cascadekv::cpu {

template <typename Isa, typename Element, int32_t kBlock>
class Prefetcher {
 public:
  /// The rows of K and V for the task's head. Past the block's end, up to kBlock, they repeat its last.
  struct Block : KeyBlock {
    std::array<const Element*, kBlock> keys;
    std::array<const Element*, kBlock> values;
  };

  /// The work on a whole block calls tick() about `ticks` times.
  Prefetcher(const Run& run, const Task& task, int32_t ticks)
      : run_(run), task_(task), progress_per_tick_(ceil_div(2 * kBlock * kWholeRow, ticks)) {
    const RowsView& q = run.arguments.q;
    for (int32_t index = 0; index < task.rows(); ++index) {
      const Row row = row_of(run, task, index);
      prefetch(row_address(q, row.query.row, row.head), run.arguments.cache.qk_dim * size_of(q.dtype));
    }
    locate(task.item.key_begin);
  }

  /// The block to work on, valid until the next call. It is empty after the last.
  const Block& advance() {
    const Block& block = blocks_[next_];
    next_ = 1 - next_;
    locate(block.first + block.count);
    return block;
  }

  void tick() {
    const Block& block = blocks_[next_];
    const int32_t begin = progress_ / kWholeRow;
    progress_ = std::min(progress_ + progress_per_tick_, goal_);
    for (int32_t row = begin; row < progress_ / kWholeRow; ++row) {
      if (block.count > 0) {
        const bool is_key = row < block.count;
        prefetch(is_key ? block.keys[row] : block.values[row - block.count],
                 (is_key ? run_.arguments.cache.qk_dim : run_.arguments.cache.v_dim) * sizeof(Element));
      } else {
        const auto destination = destination_of(run_, task_.item, row_of(run_, task_, row));
        prefetch(destination.data(), destination.size());
      }
    }
  }

 private:
  static constexpr int32_t kWholeRow = 256;  // Progress is in fixed point, and this is one row.

  /// A row that starts inside a cache line may end in one more.
  [[gnu::always_inline]] static void prefetch(const void* row, size_t bytes) {
    const size_t skew = reinterpret_cast<std::uintptr_t>(row) % kCacheLine;
    VectorMath<Isa>::prefetch(static_cast<const char*>(row) - skew, bytes + skew);
  }

  void locate(int32_t first) {
    Block& block = blocks_[next_];
    block.first = first;
    block.count = std::min(task_.item.key_end - first, kBlock);
    progress_ = 0;
    goal_ = (block.count > 0 ? 2 * block.count : task_.rows()) * kWholeRow;
    if (block.count == 0) return;
    const CacheView& cache = run_.arguments.cache;
    std::array<int64_t, kBlock> k;
    std::array<int64_t, kBlock> v;
    locate_keys(run_, task_.item, block, k.data(), v.data());
    const auto* keys = static_cast<const Element*>(cache.k.data) + task_.slice.kv_head * cache.k.head_stride;
    const auto* values =
        static_cast<const Element*>(cache.v.data) + task_.slice.kv_head * cache.v.head_stride;
    for (int32_t index = 0; index < block.count; ++index) {
      block.keys[index] = keys + k[index];
      block.values[index] = values + v[index];
    }
    std::fill(block.keys.begin() + block.count, block.keys.end(), block.keys[block.count - 1]);
    std::fill(block.values.begin() + block.count, block.values.end(), block.values[block.count - 1]);
  }

  const Run& run_;
  const Task& task_;
  int32_t progress_per_tick_;
  int32_t progress_ = 0;
  int32_t goal_ = 0;
  int next_ = 0;
  Block blocks_[2];
};

}  // namespace cascadekv::cpu
