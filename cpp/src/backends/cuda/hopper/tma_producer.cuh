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

/// One warp, for K or for V. Each lane issues one TMA box of a step.
/// Subtiles past the item stay stale: their scores are replaced, and their values are not multiplied.
template <typename Traits>
class TmaProducer {
  using Shared = SharedStorage<Traits>;
  using Tile = typename Shared::KvTile;
  static constexpr int kKeys = Shared::kKeys;

 public:
  __device__ TmaProducer(const Run& run, const TensorMaps& maps, Shared& shared, bool is_k)
      : run_(run),
        shared_(shared),
        map_(is_k ? maps.k : maps.v),
        box_rows_(maps.box_rows),
        is_k_(is_k),
        pipeline_(is_k ? shared.k_pipeline : shared.v_pipeline) {}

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
  static __device__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ int box_channel() { return lane() % Tile::kPanels * Tile::kPanelChannels; }
  [[nodiscard]] __device__ int box_row() const { return lane() / Tile::kPanels * box_rows_; }

  [[nodiscard]] __device__ Tile& tile() const { return (is_k_ ? shared_.k : shared_.v)[state_.stage]; }

  [[nodiscard]] __device__ const void* source_of(Place place, const Assignment& assignment) const {
    const CacheView& cache = run_.arguments.cache;
    return kv_source(is_k_ ? cache.k : cache.v, place, assignment.task.slice.kv_head);
  }

  /// Waits for the next stage to be empty, and returns the barrier that says when it is full.
  __device__ MBarrier& acquire_stage() const {
    pipeline_.wait_until_empty(state_);
    return pipeline_.full[state_.stage];
  }

  /// This lane's box of a step, or nowhere.
  [[nodiscard]] __device__ Place box_of(const WorkItem& item, int first_key) const {
    const int subtile = first_key + (box_row() & -kSubtileKeys);
    const bool has_box =
        box_row() < kKeys && subtile >= item.key_begin && subtile + kSubtileKeys <= item.key_end;
    return place_of(run_.schedule, item, has_box ? first_key + box_row() : -1);
  }

  /// Runs before the PDL wait, while memory is idle. That is safe, since L2 is coherent with whatever the
  /// earlier kernel still writes.
  __device__ __forceinline__ void prefetch_first_step() const {
    shared_.assigned[0].wait(0);
    const Assignment& first = shared_.assignments[0];
    if (first.consumers == Assignment::kNobody) return;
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
    MBarrier& full = acquire_stage();
    const bool is_whole = assignment.has_whole_subtiles(first_key, kKeys);
    if (is_whole) {
      full.arrive_expecting(box_bytes);
    } else {
      full.expect(box_bytes);
    }
    if (has_box) copy_box(box, assignment, full);
    if (is_whole) return;
    gather_edges(assignment, first_key);
    full.arrive_after_copies();
  }

  /// Gathers the subtiles in which the item begins and ends. Half of the lanes look up the keys of each.
  __device__ __forceinline__ void gather_edges(const Assignment& assignment, int first_key) const {
    const WorkItem& item = assignment.task.item;
    const int last_row = (item.key_end & -kSubtileKeys) - first_key;
    const bool gathers_last = item.key_end % kSubtileKeys != 0 && last_row < kKeys;
    const bool gathers_first = first_key < item.key_begin && last_row > 0;
    const int row = lane() < kSubtileKeys ? lane() : last_row + lane() - kSubtileKeys;
    const void* source = source_of(place_of(run_.schedule, item, first_key + row), assignment);
    const int dim = is_k_ ? run_.arguments.cache.qk_dim : run_.arguments.cache.v_dim;
#pragma unroll 1
    for (int edge = gathers_first ? 0 : 1; edge < (gathers_last ? 2 : 1); ++edge) {
      tile().template gather<kSubtileKeys>(edge * last_row, source, dim, edge * kSubtileKeys);
    }
  }

  __device__ __forceinline__ void copy_box(Place box, const Assignment& assignment,
                                           const MBarrier& full) const {
    // Keys that only this task reads should leave L2 before queries and partial states do.
    const bool is_streamed = assignment.task.item.band_size == 1 && assignment.consumers != Assignment::kBoth;
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(tile().address(box_row(), box_channel() / 8)),
        "l"(&map_), "r"(box_channel()), "r"(box.slot), "r"(assignment.task.slice.kv_head), "r"(box.page),
        "r"(full.address()), "l"(cache_policy(is_streamed))
        : "memory");
  }

  const Run& run_;
  Shared& shared_;
  const CUtensorMap& map_;
  int box_rows_;
  bool is_k_;
  Pipeline<Shared::kStages>& pipeline_;
  typename Shared::KvState state_;
};

}  // namespace cascadekv::cuda::hopper
