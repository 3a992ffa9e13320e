// The scalar code around a task's vector arithmetic: finding its rows and keys, masking, and writing results.
#pragma once

#include <algorithm>
#include <limits>

#include "backends/cpu/kernels.h"

namespace cascadekv::cpu {

/// One query for one head.
struct Row {
  TileQuery query;
  int32_t head;
  int32_t kv_head;
};

inline Row row_of(const Run& run, const Task& task, int32_t index) {
  return {run.schedule.queries[task.item.first_query + index / task.slice.heads],
          task.slice.first_head + index % task.slice.heads, task.slice.kv_head};
}

/// logit = (q * early) . k * late. Scaling q is free, so `late` is 1 unless the scale is so large that scaled
/// queries or their products could overflow where the logits, or their soft cap, do not.
struct LogitScale {
  float early;
  float late;
};

/// For keys that are loaded divided by `load_divisor`.
LogitScale logit_scale(const AttendArguments& arguments, int32_t kv_head, float load_divisor);

/// Keys [first, first + count) of an item.
struct KeyBlock {
  int32_t first;
  int32_t count;
};

/// The keys that a group of rows can see.
struct VisibleKeys {
  static constexpr int32_t kLast = std::numeric_limits<int32_t>::max();

  /// The keys that every row sees, and the earliest request_end.
  TileQuery common{0, 0, kLast, kLast, 0, 0, 0};
  int32_t begin = kLast;  ///< The keys that any row sees.
  int32_t end = 0;

  void include(const TileQuery& query) {
    common.visible_begin = std::max(common.visible_begin, query.visible_begin);
    common.visible_end = std::min(common.visible_end, query.visible_end);
    common.request_end = std::min(common.request_end, query.request_end);
    begin = std::min(begin, query.visible_begin);
    end = std::max(end, query.visible_end);
  }

  /// The part of a block that any row sees. If there is none, its count is 0 or less.
  [[nodiscard]] KeyBlock within(KeyBlock block) const {
    const int32_t first = std::max(block.first, begin);
    return {first, std::min(block.first + block.count, end) - first};
  }
};

/// Where each key of a block is in K and V, for KV head 0.
void locate_keys(const Run& run, const WorkItem& item, KeyBlock block, int64_t* k_offsets,
                 int64_t* v_offsets);

/// Whether apply_masks would change anything.
inline bool needs_masking(const AttendArguments& arguments, const TileQuery& query, KeyBlock block) {
  const int32_t end = block.first + block.count;
  return query.visible_begin > block.first || query.visible_end < end ||
         query.request_end - arguments.mask_columns < end || arguments.alibi_slopes != nullptr;
}

/// Applies the visible interval (causal and window), ALiBi and the user's mask to one row's logits, which are
/// already scaled and capped, and lie `stride` apart.
void apply_masks(const AttendArguments& arguments, const Row& row, KeyBlock block, float* logits,
                 int32_t stride);

/// The bytes that finish_row will write, except for the LSE.
std::span<const char> destination_of(const Run& run, const WorkItem& item, const Row& row);

/// Normalizes a row into its partial state, or into the output if the item is its only one. Before the last
/// pass of an item, it only adds to `run.passes`.
void finish_row(const Kernels& kernels, const Run& run, const WorkItem& item, const Row& row,
                WeightedSum sum);

/// Normalizes a row into the output, with its sink.
void write_result(const Kernels& kernels, const Destination& result, int32_t row, int32_t head, int32_t dim,
                  WeightedSum sum);

/// This thread's memory for tiles, aligned to a cache line. It is valid until the thread's next call.
float* thread_scratch(size_t floats);

}  // namespace cascadekv::cpu
