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
    bool is_first = true;
    shared_.for_each_assignment([&](const Assignment& assignment) {
      const int key_end = assignment.task.item.key_end;
      if (is_first) start_early(assignment);
      is_first = false;
      bool must_ask = is_keys_;
      for (int first_key = assignment.first_key(); first_key < key_end;
           first_key += kKeys, stage_.advance()) {
        if (must_ask && first_key + 2 * kKeys >= key_end) {
          shared_.wants_task.arrive_as_warp();
          must_ask = false;
        }
        load_step(assignment, first_key);
      }
    });
  }

 private:
  static __device__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ int box_channel() { return lane() % Tile::kPanels * Tile::kPanelChannels; }
  [[nodiscard]] __device__ int box_row() const { return lane() / Tile::kPanels * box_rows_; }

  /// While the kernel before this one finishes, the first step can already come as far as L2, which stays
  /// coherent with whatever that kernel still writes.
  __device__ __forceinline__ void start_early(const Assignment& assignment) const {
    const bool has_box = assignment.has_whole_boxes && box_row() < kKeys;
    const Place box =
        place_of(run_.schedule, assignment.task.item, has_box ? assignment.first_key() + box_row() : -1);
    if (box.page != Place::kNowhere) {
      asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map_),
                   "r"(box_channel()), "r"(box.slot), "r"(assignment.task.slice.kv_head), "r"(box.page));
    }
    wait_for_earlier_kernels();
  }

  /// Granules past the item stay stale: their scores are replaced, and their values are not multiplied.
  __device__ __forceinline__ void load_step(const Assignment& assignment, int first_key) {
    Tile& tile = (is_keys_ ? shared_.keys : shared_.values)[stage_.slot];
    Barrier& filled = ring_.filled[stage_.slot];
    const WorkItem& item = assignment.task.item;
    const bool may_box =
        box_row() < kKeys && assignment.is_boxed(first_key + (box_row() & -kGranule), kGranule);
    const Place box = place_of(run_.schedule, item, may_box ? first_key + box_row() : -1);
    const bool has_box = may_box && first_key + box_row() < item.key_end;
    const uint32_t box_bytes = has_box ? box_rows_ * Tile::kRowBytes : 0;

    if (assignment.is_boxed(first_key, kKeys)) {
      ring_.wait_until_free(stage_);
      filled.arrive_expecting(box_bytes);
      if (has_box) copy_box(tile, box, assignment, filled);
      return;
    }
    Place places[kKeys / kWarpSize];
#pragma unroll
    for (int part = 0; part < kKeys / kWarpSize; ++part) {
      const int key = first_key + part * kWarpSize + lane();
      places[part] = place_of(run_.schedule, item, assignment.is_boxed(key & -kGranule, kGranule) ? -1 : key);
    }
    ring_.wait_until_free(stage_);
    if (has_box) {
      filled.expect(box_bytes);
      copy_box(tile, box, assignment, filled);
    }
    const PagesView& pages = is_keys_ ? run_.arguments.cache.k : run_.arguments.cache.v;
#pragma unroll
    for (int row = 0; row < kKeys; row += kGranule) {
      if (first_key + row >= item.key_end) break;
      if (assignment.is_boxed(first_key + row, kGranule)) continue;
      const void* source = key_source(pages, places[row / kWarpSize], assignment.task.slice.kv_head);
      tile.template gather<kGranule>(row, source, run_.partials.dim, row % kWarpSize);
    }
    filled.arrive_after_gathers();
  }

  __device__ __forceinline__ void copy_box(Tile& tile, Place box, const Assignment& assignment,
                                           const Barrier& filled) const {
    // Keys that only this task reads should leave L2 before queries and partial states do.
    const bool is_streamed = assignment.task.item.band_size == 1 && assignment.groups != Assignment::kBoth;
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(tile.address(box_row(), box_channel() / 8)),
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
