// The two warps that fill the rings of keys and values through the copy engine.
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
template <typename Shared>
class PageLoader {
  using Tile = typename Shared::KeyTile;
  static constexpr int kKeys = Shared::kKeys;

 public:
  __device__ PageLoader(const Run& run, const PageMaps& maps, Shared& shared, bool is_keys)
      : run_(run),
        shared_(shared),
        map_(is_keys ? maps.k : maps.v),
        box_rows_(maps.box_rows),
        is_keys_(is_keys),
        ring_(is_keys ? shared.key_ring : shared.value_ring) {}

  __device__ __forceinline__ void run_tasks() {
    if (lane() == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&map_) : "memory");
    prefetch_first_step();
    wait_for_earlier_kernels();
    shared_.for_each_step(is_keys_, [&](const Assignment& assignment, int first_key) {
      copy_step(assignment, first_key);
      stage_.advance();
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
    ring_.wait_until_free(stage_);
    return ring_.filled[stage_.slot];
  }

  /// This lane's box of a step, or nowhere.
  [[nodiscard]] __device__ Place box_of(const WorkItem& item, int first_key) const {
    const int granule = first_key + (box_row() & -kGranule);
    const bool has_box = box_row() < kKeys && granule >= item.key_begin && granule + kGranule <= item.key_end;
    return place_of(run_.schedule, item, has_box ? first_key + box_row() : -1);
  }

  /// Memory is idle while the kernel before this one ends. L2 stays right, whatever that kernel still writes.
  __device__ __forceinline__ void prefetch_first_step() const {
    shared_.assigned[0].wait(0);
    const Assignment& first = shared_.assignments[0];
    if (first.groups == Assignment::kNobody) return;
    const Place box = box_of(first.task.item, first.first_key());
    if (box.page == Place::kNowhere) return;
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map_),
                 "r"(box_channel()), "r"(box.slot), "r"(first.task.slice.kv_head), "r"(box.page)
                 : "memory");
  }

  __device__ __forceinline__ void copy_step(const Assignment& assignment, int first_key) {
    const WorkItem& item = assignment.task.item;
    const Place box = box_of(item, first_key);
    const bool has_box = box.page != Place::kNowhere;
    const uint32_t box_bytes = has_box ? box_rows_ * Tile::kRowBytes : 0;
    Barrier& filled = claim_stage();
    const bool is_whole = assignment.has_whole_granules(first_key, kKeys);
    if (is_whole) {
      filled.arrive_expecting(box_bytes);
    } else {
      filled.expect(box_bytes);
    }
    if (has_box) copy_box(box, assignment, filled);
    if (is_whole) return;
    gather_edges(assignment, first_key);
    filled.arrive_after_gathers();
  }

  /// The granules that an item begins or ends inside. Half of the lanes look up each of the two.
  __device__ __forceinline__ void gather_edges(const Assignment& assignment, int first_key) const {
    const WorkItem& item = assignment.task.item;
    const int last_row = (item.key_end & -kGranule) - first_key;
    const bool gathers_last = item.key_end % kGranule != 0 && last_row < kKeys;
    const bool gathers_first = first_key < item.key_begin && last_row > 0;
    const int row = lane() < kGranule ? lane() : last_row + lane() - kGranule;
    const void* source = source_of(place_of(run_.schedule, item, first_key + row), assignment);
#pragma unroll 1
    for (int edge = gathers_first ? 0 : 1; edge < (gathers_last ? 2 : 1); ++edge) {
      tile().template gather<kGranule>(edge * last_row, source, run_.partials.dim, edge * kGranule);
    }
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
  Shared& shared_;
  const CUtensorMap& map_;
  int box_rows_;
  bool is_keys_;
  RingBarriers<Shared::kStages>& ring_;
  typename Shared::Stage stage_;
};

}  // namespace cascadekv::cuda::hopper
