// What the warps of one persistent block share.
#pragma once

#include <algorithm>
#include <array>

#include "backends/cuda/device/float8_rows.cuh"
#include "backends/cuda/hopper/barriers.cuh"

namespace cascadekv::cuda::hopper {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kConsumerGroups = 2;

/// Rows that are loaded the same way, and the depth of one tensor-core instruction.
inline constexpr int kGranule = kKeyAlignment;

/// How keys and values reach their tiles.
enum class Feed : std::uint8_t {
  boxes,   ///< By the copy engine, which needs pages that no box crosses.
  rows,    ///< Gathered by a warpgroup.
  float8,  ///< Gathered and widened by a warpgroup.
};

/// A task, and which consumer warpgroups run it.
struct Assignment {
  static constexpr int kNobody = 0;  ///< There are no more tasks.
  static constexpr int kBoth = 3;

  Task task;
  int groups;  ///< A bit for each.

  /// A thin task has 8 rows in each warp, where others have 16.
  [[nodiscard]] __device__ bool is_thin() const { return task.rows() <= kThinRows; }
  [[nodiscard]] __device__ int first_row(int group) const { return groups == kBoth ? group * kGroupRows : 0; }
  /// Steps start at a multiple of the copy engine's box.
  [[nodiscard]] __device__ int first_key() const { return task.item.key_begin & -kKeyAlignment; }
  /// Whether the item has some granules whole or not at all. One that it covers only in part is gathered by
  /// rows, which can leave zeros in the others.
  [[nodiscard]] __device__ bool has_whole_granules(int first_key, int keys) const {
    const WorkItem& item = task.item;
    return first_key >= item.key_begin && (first_key + keys <= item.key_end || item.key_end % kGranule == 0);
  }
};

template <int kHeadDim, Feed kHow>
struct Shared {
  static constexpr int kDim = kHeadDim;
  static constexpr Feed kFeed = kHow;
  static constexpr int kKeys = keys_per_step(kDim);
  /// Steps of float8 on their way, which take the place of some stages.
  static constexpr int kArriving = kFeed == Feed::float8 ? 256 / kDim : 0;
  static constexpr int kStages = std::max(2, (kDim == 64 ? 6 : kDim == 128 ? 3 : 2) - kArriving / 2);
  /// The dispatcher leads the key loader by one task, and that leads the slowest warp by at most
  /// kStages + kArriving + 2, so an assignment is never overwritten unread.
  static constexpr int kAssignments = kStages + kArriving + 5;
  static constexpr int kLoaderThreads = kFeed == Feed::boxes ? kWarpSize : kGroupThreads;

  using KeyTile = SharedTile<kKeys, kDim>;
  using Float8Part = Float8Rows<kKeys / kGroupWarps, kDim>[kGroupWarps];
  using Stage = Cursor<kStages>;

  SharedTile<kGroupRows, kDim> queries[kConsumerGroups];
  KeyTile keys[kStages];
  KeyTile values[kStages];
  std::array<Float8Part, 2 * kArriving> arriving;  ///< Keys and values in turn.
  Assignment assignments[kAssignments];

  RingBarriers<1> query_rings[kConsumerGroups];
  RingBarriers<kStages> key_ring;
  RingBarriers<kStages> value_ring;
  Barrier assigned[kAssignments];
  Barrier wants_task;

  __device__ void init_barriers() {
    for (RingBarriers<1>& ring : query_rings) ring.init(kWarpSize, kGroupWarps);
    key_ring.init(kLoaderThreads, kConsumerGroups * kGroupWarps);
    value_ring.init(kLoaderThreads, kConsumerGroups * kGroupWarps);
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

  /// Calls action(assignment, first_key) for each step of each task. One loader warp `asks` for the next task
  /// two steps before it needs it.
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
