// Reads a schedule on the device: a block's tasks, the query of each row, and the place of each key.
#pragma once

#include "backends/cuda/device/elements.cuh"
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/launchers.h"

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
  wait_for_earlier_kernels();  // Even with no task: under PDL, the next kernel waits only for this one.
}

/// Hides where a value comes from. The compiler can then neither compute it elsewhere, nor hoist what derives
/// from it out of a loop and spill that.
__device__ __forceinline__ uint32_t unhoisted(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// One query for one head. Its visible interval is narrowed to the item's keys.
struct Row {
  static constexpr int32_t kPadding = -1;

  TileQuery query;
  int32_t head;

  /// A row past the task's last. It sees every key, so that it never needs masking, and is not stored.
  [[nodiscard]] __device__ bool is_padding() const { return head == kPadding; }
};

/// What a rare step derives from the result holds no registers through the other steps.
__device__ __forceinline__ Row unhoisted(Row row) {
  asm volatile("" : "+r"(row.query.row), "+r"(row.query.request_end), "+r"(row.head));
  return row;
}

__device__ __forceinline__ Row row_of(const ScheduleView& schedule, const Task& task, int index) {
  const WorkItem& item = task.item;
  if (index >= task.rows()) return {{.visible_end = INT32_MAX}, Row::kPadding};
  const auto [query_index, head] = divide(index, task.slice.heads);
  TileQuery query = schedule.queries[item.first_query + query_index];
  query.visible_begin = max(query.visible_begin, item.key_begin);
  query.visible_end = min(query.visible_end, item.key_end);
  return {query, task.slice.first_head + head};
}

/// Where a key and its value lie in the KV cache.
struct Place {
  static constexpr int32_t kNowhere = -1;

  int32_t page;
  int32_t slot;
};

/// A key outside the item is nowhere.
__device__ __forceinline__ Place place_of(const Run& run, const WorkItem& item, int key) {
  if (key < item.key_begin || key >= item.key_end) return {Place::kNowhere, 0};
  const auto [entry, slot] = run.by_page_size.divide(key);
  return {run.schedule.pages[item.first_page + entry], slot};
}

}  // namespace cascadekv::cuda
