// A consumer warpgroup: the main loop and the epilogue, for up to 64 rows of each task.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/device/mma.cuh"
#include "backends/cuda/hopper/shared_storage.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

namespace cascadekv::cuda::hopper {

template <typename Traits>
class Consumer {
  using Shared = SharedStorage<Traits>;
  using Softmax = OnlineSoftmax<Traits::kFeatures>;
  static constexpr DType kDType = Traits::kDType;
  static constexpr DType kPvDType = Traits::kPvDType;
  /// Whether every tile needs a fence. The writer of a widened one has fenced it.
  static constexpr bool kIsGathered = Traits::kGathers && !Traits::kWidens;
  static constexpr int kVDim = Traits::kVDim;
  static constexpr int kKeys = Traits::kKeys;

 public:
  __device__ Consumer(const Run& run, Shared& shared, int index)
      : run_(run), shared_(shared), index_(index) {}

  __device__ __forceinline__ void run_tasks() {
    shared_.for_each_assignment([&](const Assignment& assignment) {
      const int first_key = warp_uniform(assignment.first_key);
      const int key_end = warp_uniform(assignment.task.item.key_end);
      const int consumers = warp_uniform(assignment.consumers);
      if ((consumers >> index_ & 1) == 0) return skip(first_key, key_end, assignment.step_keys(kKeys));

      const bool is_packed = Traits::kPacksHeads && warp_uniform(assignment.packed_heads) != 0;
      const int head = is_packed ? min(warp(), assignment.packed_heads - 1) : 0;
      const Task task = assignment.task_of(head);
      const int thread_rows = assignment.is_thin() ? 1 : 2;
      const int first_row = assignment.first_row(index_) + 8 * thread_rows * (warp() - head);
      const bool has_rows = is_packed ? head == warp() : first_row < task.rows();
      Softmax softmax(run_, task, first_row, warp_uniform(has_rows ? thread_rows : 0));
      Fragment<kVDim> o[1]{};
      wait_for_earlier_kernels();
      softmax.read_scales(task.slice.kv_head);
      shared_.q_pipelines[index_].wait_until_full(q_state_);
      if (is_packed) {
        attend_packed(softmax, o, first_key, key_end);
      } else {
        attend(softmax, o[0], first_key, key_end);
      }
      softmax.template store<kDType>(o[0]);
    });
  }

 private:
  static __device__ int warp() { return threadIdx.x / kWarpSize % kWarpgroupWarps; }

  /// O = softmax(Q K^T) V. The loop is software-pipelined: while the tensor cores add one step's P V, the
  /// threads start on the next P. One loop for all steps keeps the code small.
  __device__ __forceinline__ void attend(Softmax& softmax, Fragment<kVDim>& o, const int first_key,
                                         int key_end) {
    // The first step always needs a fence, for Q. After that, only an item's ragged ends are gathered.
    const int last_key = first_key + (key_end - 1 - first_key) / kKeys * kKeys;
    const int ragged_key = (key_end - first_key) % kSubtileKeys == 0 ? first_key : last_key;
    __builtin_assume(first_key <= last_key);  // Saves the code for an item with no keys.
    PackedFragment<kKeys> p{};
    [[maybe_unused]] OutputCarry<kVDim> carry;
#pragma unroll 1
    for (int key = first_key; key <= last_key; key += kKeys) {
      Fragment<kKeys> s;
      wait_for_k(kIsGathered || key == first_key || key == ragged_key);
      issue_qk<kDType>(s, q(), k());  // S = Q K^T
      if (key == first_key) {
        wgmma_wait<0>(s);
      } else {
        wait_for_v(kIsGathered || key == first_key + kKeys);
        issue_pv<kPvDType>(o, p, v(), kKeys);  // O += P V, of the step before
        wgmma_wait<1>(s);
      }
      shared_.k_pipeline.release(k_state_);
      if (key == last_key) shared_.q_pipelines[index_].release(q_state_);
      // All four warps must make each of these waits, at the same place in the code.
      const auto finish_pv = [&] {
        wgmma_wait<0>(o);
        fence_registers(p);  // Until here, its registers are the tensor cores'.
      };
      softmax.to_logits(s, key);
      if constexpr (includes(Traits::kFeatures, Features::carry)) {
        if_span_ends<span_keys(kDType), kKeys>(first_key, key, key_end, [&](SpanEnd end) {
          finish_pv();
          p = {};  // P has been used. Saying so lends its registers to the carry.
          softmax.end_span(o, carry, end);
        });
      }
      const auto release_v = [&] {
        finish_pv();
        if (key != first_key) shared_.v_pipeline.release(v_state_);
      };
      if constexpr (Traits::kSpeculates) {
        softmax.template weigh_speculatively<kPvDType>(s, p, o, release_v);  // P = exp(S - max)
      } else {
        softmax.template weigh<kPvDType>(s, p, o, release_v);
      }
    }

    wait_for_v(kIsGathered || last_key == ragged_key);
    issue_pv<kPvDType>(o, p, v(), key_end - last_key);
    wgmma_wait<0>(o);
    shared_.v_pipeline.release(v_state_);
  }

  /// Each warp has keys of its own, so it multiplies alone. A wgmma with zero weights for the other heads'
  /// keys would turn their infinite values into NaN in this head.
  __device__ __forceinline__ void attend_packed(Softmax& softmax, Fragment<kVDim> (&o)[1], int key,
                                                int key_end) {
    constexpr int kWarpKeys = kKeys / kPackedHeads;
    __builtin_assume(key < key_end);
#pragma unroll 1
    for (; key < key_end; key += kWarpKeys) {
      Fragment<kWarpKeys> s[1];
      PackedFragment<kWarpKeys> p[1]{};
      wait_for_k(false);
      multiply_qk<kDType>(s, q().from_row(warp() * kPackedRows), k().from_row(warp() * kWarpKeys));
      shared_.k_pipeline.release_after_loads(k_state_);
      if (key + kWarpKeys >= key_end) shared_.q_pipelines[index_].release_after_loads(q_state_);
      softmax.to_logits(s[0], key);
      softmax.template weigh<kDType>(s[0], p[0], o[0]);
      wait_for_v(false);
      add_pv<kDType>(o, p, v().from_row(warp() * kWarpKeys), key_end - key);
      shared_.v_pipeline.release_after_loads(v_state_);
    }
  }

  /// Releases the tiles of the other consumer's task.
  __device__ __forceinline__ void skip(int key, int key_end, int step_keys) {
#pragma unroll 1
    for (; key < key_end; key += step_keys) {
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

  const Run& run_;
  Shared& shared_;
  int index_;
  PipelineState<1> q_state_;
  typename Shared::KvState k_state_;
  typename Shared::KvState v_state_;
};

}  // namespace cascadekv::cuda::hopper
