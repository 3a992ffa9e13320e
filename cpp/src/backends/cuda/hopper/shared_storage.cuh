// The shared memory of one persistent block: its tiles, their pipelines, and its queue of tasks.
#pragma once

#include <array>

#include "backends/cuda/device/float8_rows.cuh"
#include "backends/cuda/hopper/barriers.cuh"

namespace cascadekv::cuda::hopper {

/// A task, and which consumers run it.
struct Assignment {
  static constexpr int kNobody = 0;  ///< There are no more tasks.
  static constexpr int kBoth = 3;

  Task task;
  int consumers;  ///< A bit for each.

  /// A thin task has 8 rows in each warp, where others have 16.
  [[nodiscard]] __device__ bool is_thin() const { return task.rows() <= kThinRows; }
  [[nodiscard]] __device__ int first_row(int consumer) const {
    return consumers == kBoth ? consumer * kConsumerRows : 0;
  }
  [[nodiscard]] __device__ int first_key() const { return task.item.key_begin & -kSubtileKeys; }
  /// Whether each subtile of a step lies wholly inside the item or wholly outside it. One that the item
  /// covers in part is gathered row by row, with zeros for the rest.
  [[nodiscard]] __device__ bool has_whole_subtiles(int first_key, int keys) const {
    const WorkItem& item = task.item;
    return first_key >= item.key_begin &&
           (first_key + keys <= item.key_end || item.key_end % kSubtileKeys == 0);
  }
};

template <typename Traits>
struct SharedStorage {
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kStages = Traits::kStages;
  /// The scheduler is one task ahead of the K producer, and that is at most kStages + kStagedSteps + 2 ahead
  /// of the slowest warp, so an assignment is never overwritten unread.
  static constexpr int kAssignments = kStages + Traits::kStagedSteps + 5;
  static constexpr int kProducerThreads = Traits::kGathers ? kWarpgroupThreads : kWarpSize;

  static_assert(Traits::kQkDim == Traits::kVDim, "the producers fill K and V tiles with the same code");
  using KvTile = SharedTile<kKeys, Traits::kQkDim>;
  using StagedTile = Float8Rows<kKeys / kWarpgroupWarps, Traits::kQkDim>[kWarpgroupWarps];
  using KvState = PipelineState<kStages>;

  SharedTile<kConsumerRows, Traits::kQkDim> q[kConsumers];
  SharedTile<kKeys, Traits::kQkDim> k[kStages];
  SharedTile<kKeys, Traits::kVDim> v[kStages];
  std::array<StagedTile, 2 * Traits::kStagedSteps> staged;  ///< float8 K and V in turn.
  Assignment assignments[kAssignments];

  Pipeline<1> q_pipelines[kConsumers];
  Pipeline<kStages> k_pipeline;
  Pipeline<kStages> v_pipeline;
  MBarrier assigned[kAssignments];
  MBarrier wants_task;

  __device__ void init_barriers() {
    for (Pipeline<1>& pipeline : q_pipelines) pipeline.init(kWarpSize, kWarpgroupWarps);
    k_pipeline.init(kProducerThreads, kConsumers * kWarpgroupWarps);
    v_pipeline.init(kProducerThreads, kConsumers * kWarpgroupWarps);
    for (MBarrier& barrier : assigned) barrier.init(1);
    wants_task.init(1);
    fence_async_proxy();
  }

  /// Calls action(assignment) for each task of this block.
  template <typename Action>
  __device__ __forceinline__ void for_each_assignment(Action action) const {
    for (PipelineState<kAssignments> at;; at.advance()) {
      assigned[at.stage].wait(at.phase);
      const Assignment assignment = assignments[at.stage];
      if (assignment.consumers == Assignment::kNobody) return;
      action(assignment);
    }
  }

  /// Calls action(assignment, first_key) for each step of each task. One producer warp `asks` the scheduler
  /// for the next task, two steps before it needs it.
  template <typename Action>
  __device__ __forceinline__ void for_each_step(bool asks, Action action) {
    for_each_assignment([&](const Assignment& assignment) {
      const int key_end = assignment.task.item.key_end;
      bool must_ask = asks;
      for (int first_key = assignment.first_key(); first_key < key_end; first_key += kKeys) {
        if (must_ask && first_key + 2 * kKeys >= key_end) {
          wants_task.arrive_as_warp();
          must_ask = false;
        }
        action(assignment, first_key);
      }
    });
  }
};

}  // namespace cascadekv::cuda::hopper
