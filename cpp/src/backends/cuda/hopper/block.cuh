// What the warps of one persistent block share.
#pragma once

#include "backends/cuda/hopper/barriers.cuh"

namespace cascadekv::cuda::hopper {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kConsumerGroups = 2;

/// Rows that are loaded the same way, and the depth of one tensor-core instruction.
inline constexpr int kGranule = kKeyAlignment;

/// A task, and which consumer warpgroups run it.
struct Assignment {
  static constexpr int kNobody = 0;  ///< There are no more tasks.
  static constexpr int kBoth = 3;

  Task task;
  int groups;            ///< A bit for each.
  bool has_whole_boxes;  ///< The copy engine can address the cache, and no box crosses a page.

  [[nodiscard]] __device__ int first_row(int group) const { return groups == kBoth ? group * kGroupRows : 0; }
  /// Steps start at a multiple of the copy engine's box.
  [[nodiscard]] __device__ int first_key() const { return task.item.key_begin & -kKeyAlignment; }
  /// Whether the copy engine loads all that the item has of some granules. One that the item covers only in
  /// part is gathered by rows instead, which can leave zeros in the others.
  [[nodiscard]] __device__ bool is_boxed(int first_key, int keys) const {
    const WorkItem& item = task.item;
    return has_whole_boxes && first_key >= item.key_begin &&
           (first_key + keys <= item.key_end || item.key_end % kGranule == 0);
  }
};

template <int kDim>
struct Shared {
  static constexpr int kKeys = keys_per_step(kDim);
  static constexpr int kStages = kDim == 64 ? 6 : kDim == 128 ? 3 : 2;
  /// The dispatcher leads the key loader by one task, and that leads the slowest warp by at most kStages + 2,
  /// so an assignment is never overwritten unread.
  static constexpr int kAssignments = kStages + 5;

  using KeyTile = SharedTile<kKeys, kDim>;
  using Stage = Cursor<kStages>;

  SharedTile<kGroupRows, kDim> queries[kConsumerGroups];
  KeyTile keys[kStages];
  KeyTile values[kStages];
  Assignment assignments[kAssignments];

  RingBarriers<1> query_rings[kConsumerGroups];
  RingBarriers<kStages> key_ring;
  RingBarriers<kStages> value_ring;
  Barrier assigned[kAssignments];
  Barrier wants_task;

  __device__ void init_barriers() {
    for (RingBarriers<1>& ring : query_rings) ring.init(kWarpSize, kGroupWarps);
    key_ring.init(kWarpSize, kConsumerGroups * kGroupWarps);
    value_ring.init(kWarpSize, kConsumerGroups * kGroupWarps);
    for (Barrier& barrier : assigned) barrier.init(1);
    wants_task.init(1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  /// Calls action(assignment) for each task of this block.
  template <typename Action>
  __device__ __forceinline__ void for_each_assignment(Action action) const {
    for (Cursor<kAssignments> at;; at.advance()) {
      assigned[at.slot].wait(at.lap);
      const Assignment assignment = assignments[at.slot];
      if (assignment.groups == Assignment::kNobody) return;
      action(assignment);
    }
  }
};

}  // namespace cascadekv::cuda::hopper
