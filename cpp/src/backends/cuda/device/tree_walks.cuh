// The steps in which a block of the backward pass meets the other side of a tree. All its threads walk alike.
#pragma once

#include "backends/cuda/device/elements.cuh"
#include "backends/cuda/launchers.h"

namespace cascadekv::cuda {

/// Some consecutive tokens, for one head. After the last step, `count` is 0.
struct TreeStep {
  int32_t first = 0;
  int32_t count = 0;
  int32_t head = 0;
  bool is_all_visible = false;  ///< It has all its columns, and needs no mask.
};

/// The queries of a KeyTask, head after head.
template <int kColumns>
class QueryWalk {
 public:
  __device__ QueryWalk(const TreeTile& keys, const KeyTask& task, int32_t first_head, int32_t heads)
      : keys_(keys),
        task_(task),
        first_(task.query_begin),
        head_(first_head),
        head_end_(first_head + heads) {}

  __device__ __forceinline__ TreeStep next() {
    if (head_ == head_end_) return {};
    TreeStep step{first_, min(kColumns, task_.query_end - first_), head_};
    step.is_all_visible =
        first_ >= keys_.end - 1 && first_ + kColumns <= min(keys_.common_end, task_.query_end);
    if (step.is_all_visible && keys_.window < kMaxCount) {
      // Positions rise by at most one from token to token.
      step.is_all_visible = keys_.tokens[first_].position + kColumns - keys_.lowest_position <= keys_.window;
    }
    first_ = keys_.query_from(first_ + kColumns);
    if (first_ >= task_.query_end) {
      first_ = task_.query_begin;
      ++head_;
    }
    return step;
  }

 private:
  TreeTile keys_;
  KeyTask task_;
  int32_t first_;
  int32_t head_;
  int32_t head_end_;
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
    const TreeStep step{first, end_ - first, kv_head_,
                        is_above_all_ && is_in_window && end_ - first == kColumns};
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
