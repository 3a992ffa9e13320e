// Takes tasks from the queue and hands them to the warps of a block.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/block.cuh"

namespace cascadekv::cuda::hopper {

/// One thread. It takes a task only when the key loader is about to run dry, so that the queue stays a fair
/// balance. Narrow tasks go to the two warpgroups in turn, and so overlap each other's ends.
template <int kDim>
__device__ __forceinline__ void dispatch_tasks(const Run& run, int box_rows, Shared<kDim>& shared) {
  const unsigned tasks = run.schedule.tasks;
  const int page_size = run.schedule.page_size;
  Cursor<Shared<kDim>::kAssignments> at;
  int next_narrow = 1;
  unsigned index = blockIdx.x;
  for (uint32_t parity = 0; index < tasks; parity ^= 1, at.advance()) {
    const Task task = run.schedule.task(index);
    const bool is_wide = task.rows() > kGroupRows;
    const bool has_whole_boxes =
        box_rows > 0 && ((page_size & (box_rows - 1)) == 0 || task.item.key_end <= page_size);
    shared.assignments[at.slot] =
        Assignment{task, is_wide ? Assignment::kBoth : next_narrow, has_whole_boxes};
    shared.assigned[at.slot].arrive();
    if (!is_wide) next_narrow ^= Assignment::kBoth;

    shared.wants_task.wait(parity);
    wait_for_earlier_kernels();
    // Every task draws one ticket, so the counter wraps to 0 just as the launch ends.
    index = tasks == gridDim.x ? tasks : gridDim.x + atomicInc(run.tickets, tasks - 1);
  }
  shared.assignments[at.slot].groups = Assignment::kNobody;
  shared.assigned[at.slot].arrive();
}

}  // namespace cascadekv::cuda::hopper
