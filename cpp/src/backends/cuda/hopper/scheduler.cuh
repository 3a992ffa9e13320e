// The tile scheduler: draws tasks from the grid's atomic counter and assigns them to a block's consumers.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/shared_storage.cuh"

namespace cascadekv::cuda::hopper {

/// Numbers what the blocks draw: the schedule's tasks, except that those of its short items are packed.
class Draws {
 public:
  __device__ explicit Draws(const Run& run)
      : schedule_(run.schedule),
        packs_per_item_(ceil_div(schedule_.slicing.count, kPackedHeads)),
        unpacked_(run.tasks() - run.short_items().count * schedule_.slicing.count),
        count_(unpacked_ + run.short_items().count * packs_per_item_) {
    const int32_t early_packs = run.short_items().early * packs_per_item_;
    packs_between_ =
        static_cast<int32_t>(__fdividef(early_packs, max(1, unpacked_)));  // Roughly, in less code.
  }

  [[nodiscard]] __device__ unsigned count() const { return count_; }

  struct Draw {
    int32_t first_task;
    int32_t packed_heads;  ///< As in Assignment.
  };

  __device__ Draw operator[](int32_t number) const {
    if (packs_between_ > 0 && number < unpacked_ * (1 + packs_between_)) {
      const auto [task, place] = divide(number, 1 + packs_between_);
      number = place == 0 ? task : unpacked_ + task * packs_between_ + place - 1;
    }
    if (number < unpacked_) return {number, 0};
    const auto [item, pack] = divide(number - unpacked_, packs_per_item_);
    return {unpacked_ + item * schedule_.slicing.count + pack * kPackedHeads,
            min(kPackedHeads, schedule_.slicing.count - pack * kPackedHeads)};
  }

 private:
  const ScheduleView& schedule_;
  int32_t packs_per_item_;
  int32_t unpacked_;
  int32_t count_;
  int32_t packs_between_;  // After each unpacked task. The other packs come last.
};

/// One thread. It draws a task only when the K producer is about to need one, which keeps the blocks' loads
/// even. Narrow tasks go to the two consumers in turn, so that one's epilogue overlaps the other's prologue.
/// With wide heads, the first consumer leads in every task.
template <typename Traits>
__device__ __forceinline__ void schedule_tasks(const Run& run, SharedStorage<Traits>& shared) {
  const Draws draws(run);
  const bool uses_counter = draws.count() > gridDim.x;
  PipelineState<SharedStorage<Traits>::kAssignments> at;
  int next_narrow = 1;
  unsigned number = blockIdx.x;
  int32_t head = 0;  // Of a draw that is taken head by head.
  for (uint32_t parity = 0; number < draws.count(); parity ^= 1) {
    const auto [first_task, packed_heads] = draws[number];
    const Task task = run.schedule.task(first_task + head);
    const bool takes_both = task.rows() > kConsumerRows;
    shared.assignments[at.stage] = {task, takes_both ? Assignment::kBoth : next_narrow, packed_heads,
                                    task.item.key_begin & (run.has_one_page_items ? -1 : -kSubtileKeys)};
    shared.assignment_pipeline.full[at.stage].arrive();
    at.advance();
    shared.assignment_pipeline.wait_until_empty(at);
    if (!takes_both && !Traits::kIsWide) next_narrow ^= Assignment::kBoth;

    shared.wants_task.wait(parity);
    if (!Traits::kPacksHeads && ++head < packed_heads) continue;
    if (!uses_counter) break;
    head = 0;
    wait_for_earlier_kernels();
    number = gridDim.x + atomicAdd(&run.counters->tasks_drawn, 1);
  }
  shared.assignments[at.stage].consumers = Assignment::kNobody;
  shared.assignment_pipeline.full[at.stage].arrive();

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
