// The scalar work around a task's arithmetic: who its rows are, what they see and where they go.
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

/// Keys [first, first + count) of an item.
struct KeyBlock {
  int32_t first;
  int32_t count;
};

/// What a panel of rows sees.
struct Sight {
  static constexpr int32_t kLast = std::numeric_limits<int32_t>::max();

  TileQuery common{0, 0, kLast, kLast,
                   0, 0, 0};  ///< The keys that every row sees, and the earliest request_end.
  int32_t begin = kLast;      ///< The keys that any row sees.
  int32_t end = 0;

  void include(const TileQuery& query) {
    common.visible_begin = std::max(common.visible_begin, query.visible_begin);
    common.visible_end = std::min(common.visible_end, query.visible_end);
    common.request_end = std::min(common.request_end, query.request_end);
    begin = std::min(begin, query.visible_begin);
    end = std::max(end, query.visible_end);
  }

  /// Its count is not above 0 if no row sees the block.
  [[nodiscard]] KeyBlock seen_in(KeyBlock block) const {
    const int32_t first = std::max(block.first, begin);
    return {first, std::min(block.first + block.count, end) - first};
  }
};

/// Where each key of a block is in K and V, for KV head 0.
void locate_keys(const Run& run, const WorkItem& item, KeyBlock block, int64_t* k_offsets,
                 int64_t* v_offsets);

/// Whether edit_scores would change anything.
inline bool needs_edit(const AttendArguments& arguments, const TileQuery& query, KeyBlock block) {
  const int32_t end = block.first + block.count;
  return query.visible_begin > block.first || query.visible_end < end ||
         query.request_end - arguments.mask_columns < end;
}

/// Applies the mask and the visible interval to one row's scaled and capped scores, `stride` apart.
void edit_scores(const AttendArguments& arguments, const Row& row, KeyBlock block, float* scores,
                 int32_t stride);

/// The bytes that finish_row will write, but for the LSE.
std::span<const char> destination_of(const Run& run, const WorkItem& item, const Row& row);

/// Normalizes a row into its partial state, or into the output if the item is its only one.
void finish_row(const Kernels& kernels, const Run& run, const WorkItem& item, const Row& row,
                WeightedSum sum);

void write_result(const Kernels& kernels, const Destination& result, int32_t row, int32_t head, int32_t dim,
                  WeightedSum sum);

/// This thread's memory for tiles, aligned to a cache line. It is valid until the thread's next call.
float* thread_scratch(size_t floats);

}  // namespace cascadekv::cpu
