// The shared memory of one persistent block: its tiles, their pipelines, and its queue of tasks.
#pragma once

#include <array>

#include "backends/cuda/device/float8_rows.cuh"
#include "backends/cuda/device/online_softmax.cuh"
#include "backends/cuda/hopper/barriers.cuh"

namespace cascadekv::cuda::hopper {

/// A task, and which consumers run it.
struct Assignment {
  static constexpr int kNobody = 0;  ///< There are no more tasks.
  static constexpr int kBoth = 3;

  Task task;
  int consumers;  ///< A bit for each.
  /// Unless it is 0, the task is packed: it stands for this many KV heads, from its own on. Each has a
  /// quarter of the rows of Q, K and V's tiles.
  int packed_heads;
  /// Where steps and subtiles are counted from. It is rounded down if a subtile could cross a page otherwise.
  int first_key;

  [[nodiscard]] __device__ bool is_packed() const { return packed_heads != 0; }
  /// A thin task has 8 rows in each warp, where others have 16.
  [[nodiscard]] __device__ bool is_thin() const {
    return task.rows() <= (is_packed() ? kPackedRows / 2 : kThinRows);
  }
  [[nodiscard]] __device__ int first_row(int consumer) const {
    return consumers == kBoth ? consumer * kConsumerRows : 0;
  }
  /// The task of one of the packed heads.
  [[nodiscard]] __device__ Task task_of(int head) const {
    const HeadSlice& slice = task.slice;
    return {task.item, {slice.kv_head + head, slice.first_head + head * slice.heads, slice.heads}};
  }
  [[nodiscard]] __device__ bool ends_with_subtile() const {
    return (task.item.key_end - first_key) % kSubtileKeys == 0;
  }
  [[nodiscard]] __device__ int step_keys(int tile_keys) const {
    return is_packed() ? tile_keys / kPackedHeads : tile_keys;
  }
  /// Whether each subtile of a step lies wholly inside the item or wholly outside it. One that the item
  /// covers in part is gathered row by row, with zeros for the rest.
  [[nodiscard]] __device__ bool has_whole_subtiles(int step_key, int keys) const {
    return step_key >= task.item.key_begin && (step_key + keys <= task.item.key_end || ends_with_subtile());
  }
};

/// One step's softmax, as each thread of the first consumer hands it to its twin in the second.
template <typename Traits>
struct Handover {
  Vector<uint32_t, 4> weights[Traits::kKeys / kSubtileKeys][kWarpgroupThreads];
  typename OnlineSoftmax<Traits::kFeatures>::Progress progress[kWarpgroupThreads];
};

template <typename Traits>
struct SharedStorage {
  static constexpr bool kIsWide = Traits::kIsWide;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kStages = Traits::kStages;
  /// The scheduler is one task ahead of the K producer, and that is at most kStages + kStagedSteps + 2 ahead
  /// of the slowest warp, so it never has to wait for room.
  static constexpr int kAssignments = kStages + Traits::kStagedSteps + 5;
  static constexpr int kTmaThreads = kWarpSize * (Traits::kIsLatent ? 2 : 1);
  static constexpr int kProducerThreads = Traits::kHasHelper ? kWarpgroupThreads : kTmaThreads;

  using KvState = PipelineState<kStages>;

  SharedTile<kConsumerRows, Traits::kQkDim> q[kIsWide ? 1 : kConsumers];
  SharedTile<kKeys, Traits::kQkDim> k[kStages];
  std::array<SharedTile<kKeys, Traits::kVDim>, Traits::kIsLatent ? 0 : kStages> v;
  /// K and V in turn.
  std::array<Float8Tile<kKeys, Traits::kVDim>, 2 * Traits::kStagedSteps> staged;
  std::array<Handover<Traits>, kIsWide ? 1 : 0> handover;
  Assignment assignments[kAssignments];

  Pipeline<1> q_pipelines[kConsumers];
  Pipeline<kStages> k_pipeline;
  Pipeline<kStages> v_pipeline;
  std::array<Pipeline<std::max(1, Traits::kStagedSteps)>, Traits::kWidens ? 2 : 0> staging_pipelines;
  Pipeline<1> handover_pipeline;
  Pipeline<kAssignments> assignment_pipeline;
  MBarrier wants_task;
  int touched;  ///< Never read.

  /// Calls action(tile), with the same code for K and V if their tiles are alike.
  template <typename Action>
  __device__ __forceinline__ void with_tile(bool is_k, int stage, Action action) {
    if constexpr (Traits::kIsLatent) {
      action(k[stage]);
    } else if constexpr (Traits::kQkDim == Traits::kVDim) {
      action((is_k ? k : v.data())[stage]);
    } else if (is_k) {
      action(k[stage]);
    } else {
      action(v[stage]);
    }
  }

  __device__ Pipeline<kStages>& pipeline_of(bool is_k) {
    return is_k || Traits::kIsLatent ? k_pipeline : v_pipeline;
  }

  /// A warp's quarter of the keys.
  __device__ __forceinline__ void widen(bool is_k, int staged_step, int stage, int warp) {
    constexpr int kWarpKeys = kKeys / kWarpgroupWarps;
    const auto& narrow = staged[2 * staged_step + (is_k ? 0 : 1)];
    if (is_k) {
      widen_rows<Traits::kDType, kWarpKeys>(k[stage], narrow, warp * kWarpKeys);
    } else {
      widen_rows<Traits::kPvDType, kWarpKeys>(v[stage], narrow, warp * kWarpKeys);
    }
  }

  __device__ void publish_widened(bool is_k, int stage) {
    fence_async_proxy();
    pipeline_of(is_k).full[stage].arrive();
  }

  __device__ void init_barriers() {
    if constexpr (Traits::kWidens) {
      for (auto& pipeline : staging_pipelines) pipeline.init(kTmaThreads, kWarpgroupThreads);
    }
    for (Pipeline<1>& pipeline : q_pipelines) pipeline.init(kWarpSize, kWarpgroupThreads);
    k_pipeline.init(kProducerThreads, kConsumers * kWarpgroupThreads);
    v_pipeline.init(kProducerThreads, kConsumers * kWarpgroupThreads);
    if constexpr (kIsWide) handover_pipeline.init(kWarpgroupThreads, kWarpgroupThreads);
    // The scheduler takes no assignments, and nor do the TMA warps if they are idle.
    constexpr int kOtherWarps = Traits::kGathers ? 3 : 1;
    assignment_pipeline.init(1, Traits::kWarpgroups * kWarpgroupThreads - kOtherWarps * kWarpSize);
    wants_task.init(kWarpSize);
    fence_async_proxy();
  }

  /// If the variant cannot pack heads, this leaves the compiler no code for that.
  [[nodiscard]] __device__ Assignment assignment_at(int stage) const {
    const Assignment& stored = assignments[stage];
    return {stored.task, stored.consumers, Traits::kPacksHeads ? stored.packed_heads : 0, stored.first_key};
  }

  /// Calls action(assignment) for each task of this block.
  template <typename Action>
  __device__ __forceinline__ void for_each_assignment(Action action) {
    for (PipelineState<kAssignments> at;;) {
      assignment_pipeline.wait_until_full(at);
      const Assignment assignment = assignment_at(at.stage);
      assignment_pipeline.release_after_loads(at);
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
      const int step = assignment.step_keys(kKeys);
      bool must_ask = asks;
      for (int first_key = assignment.first_key; first_key < key_end; first_key += step) {
        if (must_ask && first_key + 2 * step >= key_end) {
          wants_task.arrive_as_warp();
          must_ask = false;
        }
        action(assignment, first_key);
      }
    });
  }
};

}  // namespace cascadekv::cuda::hopper
