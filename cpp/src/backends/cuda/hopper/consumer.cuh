// A consumer warpgroup: the main loop and the epilogue, for up to 64 rows of each task.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/device/online_softmax.cuh"
#include "backends/cuda/hopper/shared_storage.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

namespace cascadekv::cuda::hopper {

template <typename Traits>
class Consumer {
  using Shared = SharedStorage<Traits>;
  static constexpr DType kDType = Traits::kDType;
  static constexpr int kVDim = Traits::kVDim;
  static constexpr int kKeys = Traits::kKeys;

 public:
  __device__ Consumer(const Run& run, Shared& shared, int index)
      : run_(run), shared_(shared), index_(index) {}

  __device__ __forceinline__ void run_tasks() {
    shared_.for_each_assignment([&](const Assignment& assignment) {
      const int first_key = warp_uniform(assignment.first_key());
      const int key_end = warp_uniform(assignment.task.item.key_end);
      const int consumers = warp_uniform(assignment.consumers);
      if ((consumers >> index_ & 1) == 0) {
        skip(first_key, key_end);
      } else {
        attend(assignment, first_key, key_end, consumers == Assignment::kBoth);
      }
    });
  }

 private:
  /// After a shuffle, the compiler knows that a branch on the value does not diverge.
  static __device__ int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

  /// O = softmax(Q K^T) V. The loop is software-pipelined: while the tensor cores add one step's P V, the
  /// threads find the maximum of the next step's S. `key` is the first key of the latest S.
  __device__ __forceinline__ void attend(const Assignment& assignment, int key, int key_end, bool is_shared) {
    const int warp = threadIdx.x / kWarpSize % kWarpgroupWarps;
    const int thread_rows = assignment.is_thin() ? 1 : 2;
    const int first_row = assignment.first_row(index_) + 8 * thread_rows * warp;
    const int live_rows = warp_uniform(first_row < assignment.task.rows() ? thread_rows : 0);
    const auto is_gathered = [&](int step) {
      return Traits::kGathers || !assignment.has_whole_subtiles(step, kKeys);
    };
    OnlineSoftmax<Traits::kFeatures> softmax(run_, assignment.task, first_row, live_rows);
    PackedFragment<kKeys> p{};
    Fragment<kVDim> o{};
    wait_for_earlier_kernels();
    softmax.read_scales(assignment.task.slice.kv_head);
    const PingPong ping_pong(index_, is_shared);

    shared_.q_pipelines[index_].wait_until_full(q_state_);
    const auto prologue = [&](auto& s) {
      wait_for_k(true);  // Its fence also covers Q, which is always gathered.
      ping_pong.wait_for_turn();
      issue_qk<kDType>(s, q(), k());
      ping_pong.pass_turn();
      finish_qk<0>(s, key + kKeys >= key_end);
      softmax.find_max(s, key);
    };
    if (Traits::kShortTaskKeys > 0 && key_end - key <= Traits::kShortTaskKeys) {
      if constexpr (Traits::kShortTaskKeys > 0) {
        Fragment<Traits::kShortTaskKeys> s;
        prologue(s);
        softmax.template exponentiate<kDType>(s, p, o);
      }
    } else {
      Fragment<kKeys> s;
      [[maybe_unused]] const int first_key = key;
      [[maybe_unused]] OutputCarry<kVDim> carry;
      prologue(s);
#pragma unroll 1
      while (true) {
        softmax.template exponentiate<kDType>(s, p, o);  // P = exp(S - max)
        if (key + kKeys >= key_end) break;
        key += kKeys;

        wait_for_k(is_gathered(key));
        ping_pong.wait_for_turn();
        issue_qk<kDType>(s, q(), k());  // S = Q K^T, of the next step
        wait_for_v(is_gathered(key - kKeys));
        issue_pv<kDType>(o, p, v(), kKeys);  // O += P V
        ping_pong.pass_turn();

        finish_qk<1>(s, key + kKeys >= key_end);
        softmax.find_max(s, key);
        finish_pv(o);
        if constexpr (includes(Traits::kFeatures, Features::carry)) {
          if_span_ends<span_keys(kDType), kKeys>(first_key, key, key_end, [&](SpanEnd end) {
            softmax.end_span(o, carry, end);
            p = {};  // P has been used. Saying so lends its registers to the carry.
          });
        }
      }
    }

    wait_for_v(is_gathered(key));
    ping_pong.wait_for_turn();
    issue_pv<kDType>(o, p, v(), key_end - key);
    ping_pong.pass_last_turn();
    finish_pv(o);
    softmax.template store<kDType>(o);
  }

  /// Releases the tiles of the other consumer's task.
  __device__ __forceinline__ void skip(int key, int key_end) {
#pragma unroll 1
    for (; key < key_end; key += kKeys) {
      shared_.k_pipeline.wait_until_full(k_state_);
      shared_.k_pipeline.release(k_state_);
      shared_.v_pipeline.wait_until_full(v_state_);
      shared_.v_pipeline.release(v_state_);
    }
  }

  [[nodiscard]] __device__ const SharedTile<kConsumerRows, Traits::kQkDim>& q() const {
    return shared_.q[index_];
  }
  [[nodiscard]] __device__ const SharedTile<kKeys, Traits::kQkDim>& k() const {
    return shared_.k[k_state_.stage];
  }
  [[nodiscard]] __device__ const SharedTile<kKeys, kVDim>& v() const { return shared_.v[v_state_.stage]; }

  /// Unlike TMA, a gather writes through the generic proxy, so it needs a fence before wgmma reads the tile.
  __device__ __forceinline__ void wait_for_k(bool is_gathered) const {
    shared_.k_pipeline.wait_until_full(k_state_);
    if (is_gathered) fence_async_proxy();
  }

  __device__ __forceinline__ void wait_for_v(bool is_gathered) const {
    shared_.v_pipeline.wait_until_full(v_state_);
    if (is_gathered) fence_async_proxy();
  }

  /// kLater products were issued after this one, and may go on running.
  template <int kLater, int kColumns>
  __device__ __forceinline__ void finish_qk(Fragment<kColumns>& s, bool is_last_step) {
    wgmma_wait<kLater>(s);
    shared_.k_pipeline.release(k_state_);
    if (is_last_step) shared_.q_pipelines[index_].release(q_state_);
  }

  __device__ __forceinline__ void finish_pv(Fragment<kVDim>& o) {
    wgmma_wait<0>(o);
    shared_.v_pipeline.release(v_state_);
  }

  const Run& run_;
  Shared& shared_;
  int index_;
  PipelineState<1> q_state_;
  typename Shared::KvState k_state_;
  typename Shared::KvState v_state_;
};

}  // namespace cascadekv::cuda::hopper
