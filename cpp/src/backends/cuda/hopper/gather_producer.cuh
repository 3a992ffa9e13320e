// The producer warpgroup for K and V that TMA cannot load, such as pages of an odd size.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/shared_storage.cuh"

namespace cascadekv::cuda::hopper {

/// One warp, which gathers a quarter of each step's keys by cp.async, or one packed head. If they are all
/// past the item, it leaves their rows stale. float8 lands in a staging buffer, and is widened some steps
/// later.
template <typename Traits>
class GatherProducer {
  using Shared = SharedStorage<Traits>;
  static constexpr bool kWidens = Traits::kWidens;
  using Bits = std::conditional_t<kWidens, std::uint8_t, std::uint16_t>;
  static constexpr int kWarpKeys = Traits::kKeys / kWarpgroupWarps;
  /// They are used in the order in which consumers need them: a step's K, then its V.
  static constexpr int kStagingBuffers = 2 * Traits::kStagedSteps;

 public:
  __device__ GatherProducer(const Run& run, Shared& shared, int warp)
      : run_(run), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run_tasks() {
    const CacheView& cache = run_.arguments.cache;
    Place next{};
    shared_.for_each_step(warp_ == 0, [&](const Assignment& assignment, int first_key) {
      const WorkItem& item = assignment.task.item;
      const int head = assignment.is_packed() ? warp_ : 0;
      const int warp_key = first_key + (warp_ - head) * kWarpKeys;
      const int own_key = warp_key + threadIdx.x % kWarpKeys;
      const Place place = first_key == assignment.first_key ? place_of(run_, item, own_key) : next;
      const int kv_head = assignment.task.slice.kv_head + head;
      const void* k_source = kv_source<Bits>(cache.k, place, kv_head);
      const void* v_source = kv_source<Bits>(cache.v, place, kv_head);
      // Or else the compiler reads `place` later, and waits there for the lookup below as well.
      asm volatile("" : "+l"(k_source), "+l"(v_source)::"memory");
      next = place_of(run_, item, own_key + assignment.step_keys(Traits::kKeys));
      const bool has_keys = warp_key < item.key_end && head < max(1, assignment.packed_heads);
      wait_for_earlier_kernels();
#pragma unroll 1
      for (int is_v = 0; is_v < (Traits::kIsLatent ? 1 : 2); ++is_v) {
        load(is_v ? v_source : k_source, is_v ? cache.v_dim : cache.qk_dim, has_keys);
      }
    });
    if constexpr (kWidens) {
      for (int buffer = 0; buffer < kStagingBuffers; ++buffer) {
        widen_oldest();
        commit(false, false);
      }
    }
  }

 private:
  __device__ __forceinline__ void load(const void* source, int dim, bool has_keys) {
    if constexpr (kWidens) {
      widen_oldest();
      if (has_keys) shared_.staged[oldest_].template gather<kWarpKeys>(first_row(), source, dim / 2);
      commit(true, has_keys);
    } else {
      Pipeline<Shared::kStages>& pipeline = shared_.pipeline_of(is_k_next_);
      pipeline.wait_until_empty(state_);
      shared_.with_tile(is_k_next_, state_.stage, [&](auto& tile) {
        if (has_keys) tile.template gather<kWarpKeys>(first_row(), source, dim);
      });
      pipeline.full[state_.stage].arrive_after_copies();
      advance();
    }
  }

  [[nodiscard]] __device__ int first_row() const { return warp_ * kWarpKeys; }

  __device__ void advance() {
    is_k_next_ = !is_k_next_ || Traits::kIsLatent;
    if (is_k_next_) state_.advance();
  }

  __device__ __forceinline__ void widen_oldest() {
    if ((pending_ >> oldest_ & 1) == 0) return;
    wait_for_copy_groups<kStagingBuffers - 1>();
    shared_.pipeline_of(is_k_next_).wait_until_empty(state_);
    __syncwarp();
    if (with_keys_ >> oldest_ & 1) shared_.widen(is_k_next_, oldest_ / 2, state_.stage, warp_);
    __syncwarp();
    shared_.publish_widened(is_k_next_, state_.stage);
    advance();
  }

  /// Makes the staging buffer that was just fetched into the newest.
  __device__ __forceinline__ void commit(bool is_pending, bool has_keys) {
    commit_copies();
    pending_ = pending_ & ~(1 << oldest_) | is_pending << oldest_;
    with_keys_ = with_keys_ & ~(1 << oldest_) | has_keys << oldest_;
    oldest_ = (oldest_ + 1) % kStagingBuffers;
  }

  const Run& run_;
  Shared& shared_;
  int warp_;
  typename Shared::KvState state_;
  bool is_k_next_ = true;
  unsigned oldest_ = 0;     // Of the staging buffers.
  unsigned pending_ = 0;    // A bit for each buffer whose tile the consumers still expect,
  unsigned with_keys_ = 0;  // and for each that holds keys of the item.
};

}  // namespace cascadekv::cuda::hopper
