// The tile scheduler: draws tasks from the grid's atomic counter and assigns them to a block's consumers.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/shared_storage.cuh"

namespace cascadekv::cuda::hopper {

/// Short tasks are drawn several at a time, since a draw takes longer than one of them. They are the heads of
/// an item, so all but the first find its tables in L1. The schedule's last tasks still go singly.
__device__ __forceinline__ unsigned tasks_to_draw(const Task& last, unsigned left, int keys_per_step) {
  constexpr unsigned kMostTasks = 8;
  const bool is_short =
      last.rows() <= kConsumerRows && last.item.key_end - last.item.key_begin <= keys_per_step;
  return is_short ? min(max(left / (4 * gridDim.x), 1U), kMostTasks) : 1;
}

/// One thread. It draws a task only when the K producer is about to need one, which keeps the blocks' loads
/// even. Narrow tasks go to the two consumers in turn, so that one's epilogue overlaps the other's prologue.
template <typename Shared>
__device__ __forceinline__ void schedule_tasks(const Run& run, Shared& shared) {
  const unsigned tasks = run.tasks();
  const bool uses_counter = tasks > gridDim.x;
  PipelineState<Shared::kAssignments> at;
  int next_narrow = 1;
  unsigned index = blockIdx.x;
  unsigned drawn_end = index + 1;
  for (uint32_t parity = 0; index < tasks; parity ^= 1, at.advance()) {
    const Task task = run.schedule.task(index);
    const bool is_wide = task.rows() > kConsumerRows;
    shared.assignments[at.stage] = Assignment{task, is_wide ? Assignment::kBoth : next_narrow};
    shared.assigned[at.stage].arrive();
    if (!is_wide) next_narrow ^= Assignment::kBoth;

    const unsigned count = tasks_to_draw(task, tasks - index, Shared::kKeys);
    shared.wants_task.wait(parity);
    if (++index < drawn_end) continue;
    if (!uses_counter) {
      index = tasks;
      continue;
    }
    wait_for_earlier_kernels();
    index = gridDim.x + atomicAdd(&run.counters->tasks_drawn, count);
    drawn_end = index + count;
  }
  shared.assignments[at.stage].consumers = Assignment::kNobody;
  shared.assigned[at.stage].arrive();

  wait_for_earlier_kernels();  // Even with no task: under PDL, the next kernel waits only for this one.
  if (!uses_counter) return;
  // The last block to finish resets both counters for the next launch.
  __threadfence();
  if (atomicInc(&run.counters->blocks_done, gridDim.x - 1) == gridDim.x - 1) {
    __threadfence();
    atomicExch(&run.counters->tasks_drawn, 0);
  }
}

}  // namespace cascadekv::cuda::hopper
