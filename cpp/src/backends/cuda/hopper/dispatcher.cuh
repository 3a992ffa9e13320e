// Takes tasks from the queue and hands them to the warps of a block.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/block.cuh"

namespace cascadekv::cuda::hopper {

/// Short tasks are drawn several at a time, since one is over sooner than a draw. They are the heads of an
/// item, so all but the first find its tables in L1. The schedule's last tasks still go singly.
__device__ __forceinline__ unsigned tasks_to_draw(const Task& last, unsigned left, int keys_per_step) {
  constexpr unsigned kMost = 8;
  const bool is_short = last.rows() <= kGroupRows && last.item.key_end - last.item.key_begin <= keys_per_step;
  return is_short ? min(max(left / (4 * gridDim.x), 1U), kMost) : 1;
}

/// One thread. It takes a task only when the key loader is about to run dry, so that the queue stays a fair
/// balance. Narrow tasks go to the two warpgroups in turn, and so overlap each other's ends.
template <typename Shared>
__device__ __forceinline__ void dispatch_tasks(const Run& run, Shared& shared) {
  const unsigned tasks = run.tasks();
  const bool has_queue = tasks > gridDim.x;
  Cursor<Shared::kAssignments> at;
  int next_narrow = 1;
  unsigned index = blockIdx.x;
  unsigned drawn_end = index + 1;
  for (uint32_t parity = 0; index < tasks; parity ^= 1, at.advance()) {
    const Task task = run.schedule.task(index);
    const bool is_wide = task.rows() > kGroupRows;
    shared.assignments[at.slot] = Assignment{task, is_wide ? Assignment::kBoth : next_narrow};
    shared.assigned[at.slot].arrive();
    if (!is_wide) next_narrow ^= Assignment::kBoth;

    const unsigned count = tasks_to_draw(task, tasks - index, Shared::kKeys);
    shared.wants_task.wait(parity);
    if (++index < drawn_end) continue;
    if (!has_queue) {
      index = tasks;
      continue;
    }
    wait_for_earlier_kernels();
    index = gridDim.x + atomicAdd(&run.counters->tasks_drawn, count);
    drawn_end = index + count;
  }
  shared.assignments[at.slot].groups = Assignment::kNobody;
  shared.assigned[at.slot].arrive();

  wait_for_earlier_kernels();  // The next kernel waits for this one alone, even if it had no task.
  if (!has_queue) return;
  __threadfence();
  if (atomicInc(&run.counters->blocks_done, gridDim.x - 1) == gridDim.x - 1) {
    __threadfence();
    atomicExch(&run.counters->tasks_drawn, 0);
  }
}

}  // namespace cascadekv::cuda::hopper
