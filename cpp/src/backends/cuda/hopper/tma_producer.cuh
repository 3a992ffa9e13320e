// The two producer warps that load K and V by TMA.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/shared_storage.cuh"
#include "backends/cuda/hopper/tensor_maps.h"

namespace cascadekv::cuda::hopper {

__device__ __forceinline__ std::uint64_t cache_policy(bool evicts_first) {
  std::uint64_t first;
  std::uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evicts_first ? first : normal;
}

/// One warp, for K or for V. A few lanes share each row of a step's boxes, and take its panels in turn.
/// A latent cache has no V, so both warps share the panels of K: one takes long to issue so many boxes.
/// float8 goes to the staging tiles. Subtiles past the item stay stale: their scores are replaced, and their
/// values are not multiplied.
template <typename Traits>
class TmaProducer {
  using Shared = SharedStorage<Traits>;
  using Panel = SharedTile<Shared::kKeys, 64>;
  static constexpr int kKeys = Shared::kKeys;
  static constexpr bool kIsLatent = Traits::kIsLatent;
  static constexpr bool kIsFloat8 = Traits::kWidens;
  using Bits = std::conditional_t<kIsFloat8, std::uint8_t, std::uint16_t>;
  static constexpr int kStages = kIsFloat8 ? Traits::kStagedSteps : Traits::kStages;
  static constexpr int kPanelChannels = Panel::kRowBytes / sizeof(Bits);
  static constexpr int kMostPanels = ceil_div(Traits::kQkDim, kPanelChannels);
  static constexpr int kRowLanes = std::min(kMostPanels, kWarpSize* kFewestBoxRows / kKeys);

 public:
  __device__ TmaProducer(const Run& run, const TensorMaps& maps, Shared& shared, bool is_k)
      : run_(run),
        shared_(shared),
        map_(is_k || kIsLatent ? maps.k : maps.v),
        box_rows_(maps.box_rows),
        is_k_(is_k),
        pipeline_(pipeline_of(shared, is_k)) {}

  __device__ __forceinline__ void run_tasks() {
    if (lane() == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&map_) : "memory");
    prefetch_first_step();
    wait_for_earlier_kernels();
    shared_.for_each_step(is_k_, [&](const Assignment& assignment, int first_key) {
      copy_step(assignment, first_key);
      state_.advance();
    });
  }

 private:
  /// This lane's boxes of a step. Their place is nowhere if it has none.
  struct Boxes {
    Place place;
    int kv_head;
  };

  static __device__ Pipeline<kStages>& pipeline_of(Shared& shared, bool is_k) {
    if constexpr (kIsFloat8) {
      return shared.staging_pipelines[is_k ? 0 : 1];
    } else {
      return shared.pipeline_of(is_k);
    }
  }

  /// Calls action(tile) with the tile that this step fills.
  template <typename Action>
  __device__ __forceinline__ void with_tile(Action action) const {
    if constexpr (kIsFloat8) {
      action(shared_.staged[2 * state_.stage + (is_k_ ? 0 : 1)]);
    } else {
      shared_.with_tile(is_k_, state_.stage, action);
    }
  }

  static __device__ int lane() { return threadIdx.x % kWarpSize; }
  [[nodiscard]] __device__ int box_row() const { return lane() / kRowLanes * box_rows_; }

  /// Calls action(panel) for each of this lane's.
  template <typename Action>
  __device__ __forceinline__ void for_each_panel(Action action) const {
    // A wide consumer leaves out the last panel of K where the heads have none.
    const bool is_wider_than_v =
        kIsLatent || (is_k_ && (!Traits::kIsWide || run_.arguments.cache.qk_dim > Traits::kVDim));
    const int panels = (is_wider_than_v ? Traits::kQkDim : Traits::kVDim) / kPanelChannels;
#pragma unroll
    for (int first = 0; first < kMostPanels; first += kRowLanes * (kIsLatent ? 2 : 1)) {
      const int panel = first + lane() % kRowLanes + (kIsLatent && !is_k_ ? kRowLanes : 0);
      if (kRowLanes == kMostPanels || panel < panels) action(panel);
    }
  }

  [[nodiscard]] __device__ Boxes boxes_of(const Assignment& assignment, int first_key) const {
    const WorkItem& item = assignment.task.item;
    const int head = assignment.is_packed() ? box_row() / (kKeys / kPackedHeads) : 0;
    const int key = first_key + box_row() - head * (kKeys / kPackedHeads);
    const int subtile = key - box_row() % kSubtileKeys;
    const bool has_boxes = box_row() < kKeys && head < max(1, assignment.packed_heads) &&
                           subtile >= item.key_begin && subtile + kSubtileKeys <= item.key_end;
    return {place_of(run_, item, has_boxes ? key : -1), assignment.task.slice.kv_head + head};
  }

  /// Runs before the PDL wait, while memory is idle. That is safe, since L2 is coherent with whatever the
  /// earlier kernel still writes.
  __device__ __forceinline__ void prefetch_first_step() const {
    shared_.assignment_pipeline.wait_until_full({});
    const Assignment first = shared_.assignment_at(0);
    if (first.consumers == Assignment::kNobody) return;
    const Boxes boxes = boxes_of(first, first.first_key);
    if (boxes.place.page == Place::kNowhere) return;
    for_each_panel([&](int panel) {
      asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map_),
                   "r"(panel * Panel::kPanelChannels), "r"(boxes.place.slot), "r"(boxes.kv_head),
                   "r"(boxes.place.page)
                   : "memory");
    });
  }

  __device__ __forceinline__ void copy_step(const Assignment& assignment, int first_key) {
    const Boxes boxes = boxes_of(assignment, first_key);
    const bool has_boxes = boxes.place.page != Place::kNowhere;
    uint32_t bytes = 0;
    for_each_panel([&](int /*panel*/) { bytes += has_boxes ? box_rows_ * Panel::kRowBytes : 0; });
    pipeline_.wait_until_empty(state_);
    MBarrier& full = pipeline_.full[state_.stage];
    const bool is_whole =
        (kIsLatent && !is_k_) || assignment.has_whole_subtiles(first_key, assignment.step_keys(kKeys));
    if (is_whole) {
      full.arrive_expecting(bytes);
    } else {
      full.expect(bytes);
    }
    if (has_boxes) copy_boxes(boxes, assignment, full);
    if (is_whole) return;
    gather_edges(assignment, first_key);
    full.arrive_after_copies();
  }

  /// Gathers the subtiles in which the item begins and ends. Half of the lanes look up the keys of each.
  __device__ __forceinline__ void gather_edges(const Assignment& assignment, int first_key) const {
    const WorkItem& item = assignment.task.item;
    const CacheView& cache = run_.arguments.cache;
    const int step_keys = assignment.step_keys(kKeys);
    const int last_row = (item.key_end - first_key) & -kSubtileKeys;
    const bool gathers_last = !assignment.ends_with_subtile() && last_row < step_keys;
    const bool gathers_first = first_key < item.key_begin && last_row > 0;
    const int row = lane() < kSubtileKeys ? lane() : last_row + lane() - kSubtileKeys;
    const Place place = place_of(run_, item, first_key + row);
#pragma unroll 1
    for (int head = 0; head < max(1, assignment.packed_heads); ++head) {
      const void* source =
          kv_source<Bits>(is_k_ ? cache.k : cache.v, place, assignment.task.slice.kv_head + head);
#pragma unroll 1
      for (int edge = gathers_first ? 0 : 1; edge < (gathers_last ? 2 : 1); ++edge) {
        with_tile([&](auto& tile) {
          tile.template gather<kSubtileKeys>(head * step_keys + edge * last_row, source,
                                             (is_k_ ? cache.qk_dim : cache.v_dim) / (kIsFloat8 ? 2 : 1),
                                             edge * kSubtileKeys);
        });
      }
    }
  }

  __device__ __forceinline__ void copy_boxes(const Boxes& boxes, const Assignment& assignment,
                                             const MBarrier& full) const {
    // Keys that only this task reads should leave L2 before queries and partial states do.
    const bool is_streamed = assignment.task.item.band_size == 1 && run_.schedule.slicing.per_group == 1 &&
                             assignment.consumers != Assignment::kBoth;
    uint32_t row_address;
    with_tile([&](auto& tile) { row_address = tile.address(box_row(), 0); });
    for_each_panel([&](int panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(row_address + panel * Panel::kPanelBytes),
          "l"(&map_), "r"(panel * Panel::kPanelChannels), "r"(boxes.place.slot), "r"(boxes.kv_head),
          "r"(boxes.place.page), "r"(full.address()), "l"(cache_policy(is_streamed))
          : "memory");
    });
  }

  const Run& run_;
  Shared& shared_;
  const CUtensorMap& map_;
  int box_rows_;
  bool is_k_;
  Pipeline<kStages>& pipeline_;
  PipelineState<kStages> state_;
};

}  // namespace cascadekv::cuda::hopper
