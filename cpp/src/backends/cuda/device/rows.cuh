// The rows of a task: who they are, how their scores are edited, and where their results go.
#pragma once

#include "backends/cuda/device/elements.cuh"
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/launchers.h"
#include "contract/softmax.h"

namespace cascadekv::cuda {

/// The body of a kernel whose grid is Run::blocks wide.
template <typename Action>
__device__ __forceinline__ void for_each_task(const Run& run, Action action) {
  let_next_kernel_start();
  const int tasks = run.tasks();
  for (int index = blockIdx.x; index < tasks; index += gridDim.x) {
    action(run.schedule.task(index));
    __syncthreads();
  }
  wait_for_earlier_kernels();  // The next kernel waits for this one alone, even if it had no task.
}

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
  if (index >= task.rows()) return {{0, 0, INT32_MAX, 0, 0, 0, 0}, Row::kPadding};
  const auto [query_index, head] = divide(index, task.slice.heads);
  TileQuery query = schedule.queries[item.first_query + query_index];
  query.visible_begin = max(query.visible_begin, item.key_begin);
  query.visible_end = min(query.visible_end, item.key_end);
  return {query, task.slice.first_head + head};
}

struct Place {
  static constexpr int32_t kNowhere = -1;

  int32_t page;
  int32_t slot;
};

/// Where a key is stored, or nowhere if it is outside the item.
__device__ __forceinline__ Place place_of(const ScheduleView& schedule, const WorkItem& item, int key) {
  if (key < item.key_begin || key >= item.key_end) return {Place::kNowhere, 0};
  const auto [entry, slot] = divide(key, schedule.page_size);
  return {schedule.pages[item.first_page + entry], slot};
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

  /// Calls action(masked), where masked(score, key) suits the mask's dtype. There must be a mask.
  template <typename Action>
  __device__ __forceinline__ void with_mask(Action action) const {
    const auto call = [&](const auto* mask, auto apply) {
      action([&, row = mask + key_zero_](float score, int key) {
        return key < masked_begin_ || key >= masked_end_ ? score : apply(score, row[key]);
      });
    };
    const RowsView& mask = arguments_.mask;
    if (mask.dtype == DType::boolean) {
      call(static_cast<const std::uint8_t*>(mask.data),
           [](float score, std::uint8_t is_visible) { return is_visible != 0 ? score : -kInfinity; });
    } else if (mask.dtype == DType::float32) {
      call(static_cast<const float*>(mask.data),
           [](float score, float bias) { return add_bias(score, bias); });
    } else {
      call(static_cast<const std::uint16_t*>(mask.data), [&](float score, std::uint16_t bits) {
        return add_bias(score, mask.dtype == DType::float16 ? __half2float(__ushort_as_half(bits))
                                                            : __uint_as_float(bits << 16));
      });
    }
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
