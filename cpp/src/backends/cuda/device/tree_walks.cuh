// The steps in which a block of the backward pass meets the other side of a tree. All its threads walk alike.
#pragma once

#include "backends/cuda/device/elements.cuh"
#include "backends/cuda/launchers.h"

namespace cascadekv::cuda {

/// What it takes to tell which pairs of a step are visible.
enum class Masking : int32_t {
  none,       ///< All are, and the step has all its columns.
  intervals,  ///< Each row sees an interval of the columns.
  columns,    ///< The token of each column matters.
};

/// Some consecutive tokens, for one head. After the last step, `count` is 0.
struct alignas(16) TreeStep {
  int32_t first = 0;
  int32_t count = 0;
  int32_t head = 0;
  Masking masking = Masking::none;
};

/// The constructor of TreeTile, shared among the lanes of a warp.
__device__ __forceinline__ TreeTile tile_by_warp(const TreeToken* tokens, int32_t begin, int32_t end,
                                                 int32_t window) {
  const int32_t share = ceil_div(end - begin, kWarpSize);
  const int32_t own = begin + threadIdx.x % kWarpSize * share;
  TreeTile tile(tokens, own, min(end, own + share), window);
  tile.begin = begin;
  tile.end = end;
  tile.subtree_end = __reduce_max_sync(kAllLanes, tile.subtree_end);
  tile.common_end = __reduce_min_sync(kAllLanes, tile.common_end);
  tile.lowest_position = __reduce_min_sync(kAllLanes, tile.lowest_position);
  tile.highest_position = __reduce_max_sync(kAllLanes, tile.highest_position);
  return tile;
}

/// The queries of a KeyTask, downwards, each step for all the heads of a group in turn.
template <int kColumns>
class QueryWalk {
 public:
  __device__ QueryWalk(const TreeTile& keys, const int32_t* chain_begins, const KeyTask& task, int32_t group)
      : keys_(keys),
        chain_begins_(chain_begins),
        begin_(task.query_begin),
        group_(group),
        head_end_((task.kv_head + 1) * group),
        step_{.first = task.query_end, .head = head_end_ - 1} {}

  __device__ __forceinline__ TreeStep next() {
    if (++step_.head == head_end_) step_ = step_before(step_.first);
    return step_;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ TreeStep step_before(int32_t end) const {
    const bool has_window = keys_.window < kMaxCount;
    while (has_window && end > begin_) {  // Skips the queries whose windows begin after the keys.
      const int32_t excess = keys_.tokens[end - 1].position - keys_.highest_position - keys_.window;
      if (excess < 0) break;
      end = max(end - 1 - excess, chain_begins_[end - 1]);
    }
    if (end <= begin_) return {.first = begin_, .head = head_end_ - 1};
    const int32_t first = (end - 1) / kColumns * kColumns;
    // Positions rise by at most one from token to token.
    const bool is_in_window =
        !has_window || keys_.tokens[first].position + kColumns - keys_.lowest_position <= keys_.window;
    const bool is_below_all = first >= keys_.end - 1 && first + kColumns <= min(keys_.common_end, end);
    return {first, end - first, head_end_ - group_,
            !is_in_window  ? Masking::columns
            : is_below_all ? Masking::none
                           : Masking::intervals};
  }

  TreeTile keys_;
  const int32_t* chain_begins_;
  int32_t begin_;
  int32_t group_;
  int32_t head_end_;
  TreeStep step_;
};

/// The keys of a tile of queries, downwards: its own tokens, and then the ancestors of its first. Those lie
/// in chains of consecutive tokens, and no step leaves its chain.
template <int kColumns>
class KeyWalk {
 public:
  __device__ KeyWalk(const TreeTile& queries, const int32_t* chain_begins, int32_t kv_head)
      : queries_(queries), chain_begins_(chain_begins), kv_head_(kv_head) {
    enter_chain(queries.begin);
    end_ = queries.end;
  }

  __device__ __forceinline__ TreeStep next() {
    if (end_ <= begin_ && above_ >= 0) enter_chain(above_);
    if (end_ <= begin_) return {};
    const int32_t first = max(begin_, end_ - kColumns);
    // Once a key is an ancestor of all the queries, so are the keys that follow.
    is_above_all_ = is_above_all_ ||
                    (end_ - 1 <= queries_.begin && queries_.tokens[end_ - 1].subtree_end >= queries_.end);
    const bool is_in_window = queries_.highest_position - (first + index_to_position_) < queries_.window;
    TreeStep step{first, end_ - first, kv_head_, Masking::columns};
    if (is_in_window && (is_above_all_ || queries_.common_end >= queries_.end)) {
      step.masking = is_above_all_ && step.count == kColumns ? Masking::none : Masking::intervals;
    }
    end_ = first;
    return step;
  }

 private:
  /// Takes the chain up to its token `last`, as far as some query's window reaches.
  __device__ void enter_chain(int32_t last) {
    index_to_position_ = queries_.tokens[last].position - last;
    const int32_t chain_begin = chain_begins_[last];
    const int32_t first_in_window = queries_.lowest_position - queries_.window + 1 - index_to_position_;
    begin_ = max(chain_begin, first_in_window);
    end_ = last + 1;
    above_ = first_in_window < chain_begin ? queries_.tokens[chain_begin].previous : -1;
  }

  TreeTile queries_;
  const int32_t* chain_begins_;
  int32_t kv_head_;
  int32_t begin_ = 0;  // What is left of the chain.
  int32_t end_ = 0;
  int32_t above_ = -1;  // The last token of the next chain.
  int32_t index_to_position_ = 0;
  bool is_above_all_ = false;
};

}  // namespace cascadekv::cuda
