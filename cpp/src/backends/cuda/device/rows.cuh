// The rows of a task: who they are, how their scores are edited, and where their results go.
#pragma once

#include "backends/cuda/device/elements.cuh"
#include "backends/cuda/launchers.h"
#include "contract/softmax.h"

namespace cascadekv::cuda {

/// One query for one head. Its visible interval is narrowed to the item's keys.
struct Row {
  static constexpr int32_t kPadding = -1;

  TileQuery query;
  int32_t head;

  /// A row past the task's last. It sees every key, so that it never asks for masking, and is not stored.
  [[nodiscard]] __device__ bool is_padding() const { return head == kPadding; }
};

__device__ __forceinline__ Row row_of(const ScheduleView& schedule, const Task& task, int index) {
  const WorkItem& item = task.item;
  if (index >= task.rows()) return {{0, 0, INT32_MAX, 0, 0}, Row::kPadding};
  const int query_index = static_cast<unsigned>(index) / static_cast<unsigned>(task.slice.heads);
  TileQuery query = schedule.queries[item.first_query + query_index];
  query.visible_begin = max(query.visible_begin, item.key_begin);
  query.visible_end = min(query.visible_end, item.key_end);
  return {query, task.slice.first_head + index - query_index * task.slice.heads};
}

struct Place {
  static constexpr int32_t kNowhere = -1;

  int32_t page;
  int32_t slot;
};

/// Where a key is stored, or nowhere if it is outside the item.
__device__ __forceinline__ Place place_of(const ScheduleView& schedule, const WorkItem& item, int key) {
  if (key < item.key_begin || key >= item.key_end) return {Place::kNowhere, 0};
  const int entry = static_cast<unsigned>(key) / static_cast<unsigned>(schedule.page_size);
  return {schedule.pages[item.first_page + entry], key - entry * schedule.page_size};
}

/// Applies the softcap and the mask of one row to natural-log scores.
class ScoreEditor {
 public:
  __device__ ScoreEditor(const AttendArguments& arguments, const Row& row) : arguments_(arguments) {
    if (arguments.mask.data == nullptr || row.is_padding()) return;
    const int64_t mask_begin = row.query.request_end - arguments.mask_columns;
    masked_begin_ = static_cast<int32_t>(max(mask_begin, int64_t{0}));
    masked_end_ = row.query.request_end;
    key_zero_ = arguments.mask.offset(row.query.row, row.head) - mask_begin;
  }

  [[nodiscard]] __device__ bool masks_before(int key) const { return masked_begin_ < key; }

  [[nodiscard]] __device__ float capped(float score) const {
    return arguments_.softcap * tanhf(__fdividef(score, arguments_.softcap));
  }

  [[nodiscard]] __device__ float masked(float score, int key) const {
    if (key < masked_begin_ || key >= masked_end_) return score;
    const RowsView& mask = arguments_.mask;
    if (mask.dtype != DType::boolean)
      return add_bias(score, load_float(mask.data, mask.dtype, key_zero_ + key));
    return static_cast<const std::uint8_t*>(mask.data)[key_zero_ + key] != 0 ? score : -kInfinity;
  }

 private:
  const AttendArguments& arguments_;
  int32_t masked_begin_ = INT32_MAX;
  int32_t masked_end_ = 0;
  int64_t key_zero_ = 0;  // The offset in the mask that key 0 would have.
};

/// Where a weighted sum of values goes, and the factor that normalizes it.
struct Target {
  void* data;
  DType dtype;
  int64_t offset;
  float factor;
};

/// Finishes a row of the output. One of the threads that share the row `writes_lse`.
__device__ __forceinline__ Target final_target(const Destination& result, int row, int head, float shift,
                                               float total, bool writes_lse) {
  const RowsView& sinks = result.sinks;
  const float sink = sinks.data == nullptr ? -kInfinity : load_float(sinks.data, sinks.dtype, head) * kLog2E;
  const Normalizer normalizer = normalize(shift, total, sink);
  if (writes_lse && result.lse.data != nullptr) {
    static_cast<float*>(result.lse.data)[result.lse.offset(row, head)] =
        normalizer.lse * result.lse_from_log2;
  }
  return {result.out.data, result.out.dtype, result.out.offset(row, head), normalizer.factor};
}

/// Finishes a task's row: into its partial state, or into the output if the item is its only one.
__device__ __forceinline__ Target target_of(const Run& run, int split, const Row& row, float shift,
                                            float total, bool writes_lse) {
  if (row.query.first_slot == TileQuery::kFinal) {
    return final_target(run.arguments.result, row.query.row, row.head, shift, total, writes_lse);
  }
  const int64_t index = run.partials.index(row.query.first_slot + split, row.head);
  const Normalizer normalizer = normalize(shift, total);
  if (writes_lse) run.partials.lse[index] = normalizer.lse;
  return {run.partials.out, DType::float32, index * run.partials.dim, normalizer.factor};
}

}  // namespace cascadekv::cuda
