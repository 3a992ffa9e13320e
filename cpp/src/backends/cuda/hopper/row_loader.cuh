// The warpgroup that gathers keys and values where the copy engine cannot: from odd pages, or from float8.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/block.cuh"

namespace cascadekv::cuda::hopper {

/// One warp, which has a quarter of each step's keys. If they are all past the item, it leaves them stale.
template <DType kDType, typename Shared>
class RowLoader {
  static constexpr int kWarpKeys = Shared::kKeys / kGroupWarps;
  /// Parts take turns in the order in which consumers need them: a step's keys, then its values.
  static constexpr int kArrivingParts = 2 * Shared::kArriving;

 public:
  __device__ RowLoader(const Run& run, Shared& shared, int warp) : run_(run), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run_tasks() {
    Place next{};
    shared_.for_each_step(warp_ == 0, [&](const Assignment& assignment, int first_key) {
      const WorkItem& item = assignment.task.item;
      const int own_key = first_key + warp_ * kWarpKeys + threadIdx.x % kWarpKeys;
      const Place place = first_key == assignment.first_key() ? place_of(run_.schedule, item, own_key) : next;
      next = place_of(run_.schedule, item, own_key + Shared::kKeys);
      const bool is_live = first_key + warp_ * kWarpKeys < item.key_end;
      wait_for_earlier_kernels();
#pragma unroll 1
      for (int is_values = 0; is_values < 2; ++is_values) {
        load(is_values ? run_.arguments.cache.v : run_.arguments.cache.k, place,
             assignment.task.slice.kv_head, is_live);
      }
    });
    if constexpr (Shared::kFeed == Feed::float8) {
      for (int part = 0; part < kArrivingParts; ++part) {
        widen_oldest();
        commit(false, false);
      }
    }
  }

 private:
  __device__ __forceinline__ void load(const PagesView& pages, Place place, int kv_head, bool is_live) {
    const int dim = run_.partials.dim;
    if constexpr (Shared::kFeed == Feed::float8) {
      widen_oldest();
      if (is_live)
        shared_.arriving[oldest_][warp_].fetch(key_source<std::uint8_t>(pages, place, kv_head), dim);
      commit(true, is_live);
    } else {
      fill_next_tile([&](auto& tile, Barrier& filled) {
        if (is_live)
          tile.template gather<kWarpKeys>(warp_ * kWarpKeys, key_source(pages, place, kv_head), dim);
        filled.arrive_after_gathers();
      });
    }
  }

  template <typename Fill>
  __device__ __forceinline__ void fill_next_tile(Fill fill) {
    auto& ring = has_filled_keys_ ? shared_.value_ring : shared_.key_ring;
    ring.wait_until_free(stage_);
    fill((has_filled_keys_ ? shared_.values : shared_.keys)[stage_.slot], ring.filled[stage_.slot]);
    if (has_filled_keys_) stage_.advance();
    has_filled_keys_ = !has_filled_keys_;
  }

  __device__ __forceinline__ void widen_oldest() {
    if ((pending_ >> oldest_ & 1) == 0) return;
    asm volatile("cp.async.wait_group %0;" ::"n"(kArrivingParts - 1) : "memory");
    fill_next_tile([&](auto& tile, Barrier& filled) {
      if (live_ >> oldest_ & 1)
        shared_.arriving[oldest_][warp_].template widen<kDType>(tile, warp_ * kWarpKeys);
      filled.arrive();
    });
  }

  /// Makes what was just fetched the newest part.
  __device__ __forceinline__ void commit(bool is_pending, bool is_live) {
    asm volatile("cp.async.commit_group;" ::: "memory");
    pending_ = pending_ & ~(1 << oldest_) | is_pending << oldest_;
    live_ = live_ & ~(1 << oldest_) | is_live << oldest_;
    oldest_ = (oldest_ + 1) % kArrivingParts;
  }

  const Run& run_;
  Shared& shared_;
  int warp_;
  typename Shared::Stage stage_;
  bool has_filled_keys_ = false;  // Of that stage.
  unsigned oldest_ = 0;           // In Shared::arriving.
  unsigned pending_ = 0;          // A bit for each part there that is owed a tile,
  unsigned live_ = 0;             // and for each that has rows for it.
};

}  // namespace cascadekv::cuda::hopper
