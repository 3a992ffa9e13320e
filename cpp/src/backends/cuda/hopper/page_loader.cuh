// The two warps that fill the rings of keys and values.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/block.cuh"
#include "backends/cuda/hopper/page_maps.h"

namespace cascadekv::cuda::hopper {

__device__ __forceinline__ std::uint64_t cache_policy(bool evicts_first) {
  std::uint64_t first;
  std::uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evicts_first ? first : normal;
}

/// One warp, for the keys or for the values. Each lane has one box of a step.
/// Granules past the item stay stale: their scores are replaced, and their values are not multiplied.
template <int kDim>
class PageLoader {
  using Tile = typename Shared<kDim>::KeyTile;
  static constexpr int kKeys = Shared<kDim>::kKeys;

 public:
  __device__ PageLoader(const Run& run, const PageMaps& maps, Shared<kDim>& shared, bool is_keys)
      : run_(run),
        shared_(shared),
        map_(is_keys ? maps.k : maps.v),
        box_rows_(maps.box_rows),
        is_keys_(is_keys),
        ring_(is_keys ? shared.key_ring : shared.value_ring) {}

  __device__ __forceinline__ void run_tasks() {
    if (box_rows_ > 0 && lane() == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&map_) : "memory");
    shared_.for_each_assignment([&](const Assignment& assignment) {
      const int key_end = assignment.task.item.key_end;
      bool must_ask = is_keys_;
      for (int first_key = assignment.first_key(); first_key < key_end;
           first_key += kKeys, stage_.advance()) {
        if (must_ask && first_key + 2 * kKeys >= key_end) {
          shared_.wants_task.arrive_as_warp();
          must_ask = false;
        }
        if (assignment.has_whole_boxes) {
          copy_step(assignment, first_key);
        } else {
          gather_step(assignment, first_key);
        }
      }
    });
  }

 private:
  static __device__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ int box_channel() { return lane() % Tile::kPanels * Tile::kPanelChannels; }
  [[nodiscard]] __device__ int box_row() const { return lane() / Tile::kPanels * box_rows_; }

  [[nodiscard]] __device__ Tile& tile() const {
    return (is_keys_ ? shared_.keys : shared_.values)[stage_.slot];
  }

  [[nodiscard]] __device__ const void* source_of(Place place, const Assignment& assignment) const {
    const CacheView& cache = run_.arguments.cache;
    return key_source(is_keys_ ? cache.k : cache.v, place, assignment.task.slice.kv_head);
  }

  /// Returns the barrier that announces the step.
  __device__ Barrier& claim_stage() const {
    wait_for_earlier_kernels();
    ring_.wait_until_free(stage_);
    return ring_.filled[stage_.slot];
  }

  __device__ __forceinline__ void copy_step(const Assignment& assignment, int first_key) {
    const WorkItem& item = assignment.task.item;
    const int granule = first_key + (box_row() & -kGranule);
    const bool has_box = box_row() < kKeys && granule >= item.key_begin && granule + kGranule <= item.key_end;
    const Place box = place_of(run_.schedule, item, has_box ? first_key + box_row() : -1);
    const uint32_t box_bytes = has_box ? box_rows_ * Tile::kRowBytes : 0;
    if (assignment.is_boxed(first_key, kKeys)) {
      Barrier& filled = claim_stage();
      filled.arrive_expecting(box_bytes);
      if (has_box) copy_box(box, assignment, filled);
      return;
    }
    // The item begins or ends inside a granule. Half of the lanes look up each of the two.
    const int last_row = (item.key_end & -kGranule) - first_key;
    const bool gathers_last = item.key_end % kGranule != 0 && last_row < kKeys;
    const bool gathers_first = first_key < item.key_begin && last_row > 0;
    const int row = lane() < kGranule ? lane() : last_row + lane() - kGranule;
    const Place edge = place_of(run_.schedule, item, first_key + row);
    Barrier& filled = claim_stage();
    if (has_box) {
      filled.expect(box_bytes);
      copy_box(box, assignment, filled);
    }
    const void* source = source_of(edge, assignment);
    if (gathers_first) tile().template gather<kGranule>(0, source, run_.partials.dim);
    if (gathers_last) tile().template gather<kGranule>(last_row, source, run_.partials.dim, kGranule);
    filled.arrive_after_gathers();
  }

  __device__ __forceinline__ void gather_step(const Assignment& assignment, int first_key) {
    const WorkItem& item = assignment.task.item;
    Place next = place_of(run_.schedule, item, first_key + lane());
    Barrier& filled = claim_stage();
    const int rows = min(kKeys, item.key_end - first_key);
#pragma unroll 1
    for (int row = 0; row < rows; row += kWarpSize) {
      const void* source = source_of(next, assignment);
      next = place_of(run_.schedule, item, first_key + row + kWarpSize + lane());
      tile().template gather<kWarpSize>(row, source, run_.partials.dim);
    }
    filled.arrive_after_gathers();
  }

  __device__ __forceinline__ void copy_box(Place box, const Assignment& assignment,
                                           const Barrier& filled) const {
    // Keys that only this task reads should leave L2 before queries and partial states do.
    const bool is_streamed = assignment.task.item.band_size == 1 && assignment.groups != Assignment::kBoth;
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(tile().address(box_row(), box_channel() / 8)),
        "l"(&map_), "r"(box_channel()), "r"(box.slot), "r"(assignment.task.slice.kv_head), "r"(box.page),
        "r"(filled.address()), "l"(cache_policy(is_streamed))
        : "memory");
  }

  const Run& run_;
  Shared<kDim>& shared_;
  const CUtensorMap& map_;
  int box_rows_;
  bool is_keys_;
  RingBarriers<Shared<kDim>::kStages>& ring_;
  typename Shared<kDim>::Stage stage_;
};

}  // namespace cascadekv::cuda::hopper
