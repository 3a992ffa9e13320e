// A consumer warpgroup for wide heads. Both have the same rows, and each sums half of V's channels. The first
// leads: it alone computes the weights, and hands them over through shared memory.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/shared_storage.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

namespace cascadekv::cuda::hopper {

template <typename Traits>
class WideConsumer {
  using Shared = SharedStorage<Traits>;
  using Softmax = OnlineSoftmax<Traits::kFeatures>;
  using Weights = PackedFragment<Traits::kKeys>;
  static constexpr DType kDType = Traits::kDType;
  static constexpr int kChannels = Traits::kVDim / kConsumers;
  static constexpr int kKeys = Traits::kKeys;

 public:
  __device__ WideConsumer(const Run& run, Shared& shared, int index)
      : run_(run), shared_(shared), index_(index) {}

  __device__ __forceinline__ void run_tasks() {
    shared_.for_each_assignment([&](const Assignment& assignment) { attend(assignment); });
  }

 private:
  static __device__ int thread() { return threadIdx.x % kWarpgroupThreads; }

  __device__ __forceinline__ void attend(const Assignment& assignment) {
    const int first_key = warp_uniform(assignment.first_key);
    const int key_end = warp_uniform(assignment.task.item.key_end);
    const int thread_rows = assignment.is_thin() ? 1 : 2;
    const int first_row = 8 * thread_rows * (thread() / kWarpSize);
    const int live_rows = warp_uniform(first_row < assignment.task.rows() ? thread_rows : 0);
    Softmax softmax(run_, assignment.task, first_row, live_rows);
    Fragment<kChannels> o{};
    OutputCarry<kChannels> carry;
    wait_for_earlier_kernels();
    softmax.read_scales(assignment.task.slice.kv_head);
    if (index_ == 0) shared_.q_pipelines[0].wait_until_full(q_state_);

#pragma unroll 1
    for (int key = first_key; key < key_end; key += kKeys) {
      // Unlike TMA, a gather writes through the generic proxy. The first fence also covers Q.
      const bool needs_fence = Traits::kGathers || key == first_key || key + kKeys > key_end;
      shared_.k_pipeline.wait_until_full(k_state_);
      if (needs_fence) fence_async_proxy();
      Weights p = index_ == 0 ? lead(softmax, o, key, key + kKeys >= key_end) : follow(softmax, o);
      if_span_ends<span_keys(kDType), kKeys>(first_key, key, key_end,
                                             [&](SpanEnd end) { softmax.end_span(o, carry, end); });
      if constexpr (Traits::kIsLatent) {
        add_values(o, p, shared_.k[k_state_.stage], key_end - key);
        shared_.k_pipeline.release(k_state_);
      } else {
        shared_.v_pipeline.wait_until_full(v_state_);
        if (needs_fence) fence_async_proxy();
        add_values(o, p, shared_.v[v_state_.stage], key_end - key);
        shared_.v_pipeline.release(v_state_);
      }
    }
    softmax.template store<kDType>(o, index_ * kChannels);
  }

  __device__ __forceinline__ Weights lead(Softmax& softmax, Fragment<kChannels>& o, int key,
                                          bool is_last_step) {
    Fragment<kKeys> s;
    const auto& q = shared_.q[0];
    const auto& k = shared_.k[k_state_.stage];
    if constexpr (Traits::kIsLatent) {
      issue_qk<kDType>(s, q, k);
    } else {
      // Plain heads seldom have K's last panel.
      constexpr int kPanel = Traits::kQkDim - Traits::kVDim;
      issue_qk<kDType>(s, q.template slice<Traits::kVDim>(0), k.template slice<Traits::kVDim>(0));
      if (run_.arguments.cache.qk_dim > Traits::kVDim) {
        constexpr int kLast = Traits::kVDim / kPanel;
        issue_qk<kDType, true>(s, q.template slice<kPanel>(kLast), k.template slice<kPanel>(kLast));
      }
    }
    wgmma_wait<0>(s);
    if constexpr (!Traits::kIsLatent) shared_.k_pipeline.release(k_state_);
    if (is_last_step) shared_.q_pipelines[0].release(q_state_);
    Weights p{};
    softmax.to_logits(s, key);
    softmax.template weigh_speculatively<kDType>(s, p, o);

    Handover<Traits>& handover = shared_.handover[0];
    shared_.handover_pipeline.wait_until_empty(handover_state_);
#pragma unroll
    for (int pair = 0; pair < std::size(p.pairs); pair += 4) {
      const uint32_t* pairs = p.pairs + pair;
      handover.weights[pair / 4][thread()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    handover.progress[thread()] = softmax.progress();
    shared_.handover_pipeline.full[0].arrive();
    handover_state_.advance();
    return p;
  }

  __device__ __forceinline__ Weights follow(Softmax& softmax, Fragment<kChannels>& o) {
    if constexpr (!Traits::kIsLatent) shared_.k_pipeline.release(k_state_);
    const Handover<Traits>& handover = shared_.handover[0];
    shared_.handover_pipeline.wait_until_full(handover_state_);
    Weights p;
#pragma unroll
    for (int pair = 0; pair < std::size(p.pairs); pair += 4) {
      const Vector<uint32_t, 4> pairs = handover.weights[pair / 4][thread()];
#pragma unroll
      for (int index = 0; index < 4; ++index) p.pairs[pair + index] = pairs.items[index];
    }
    const typename Softmax::Progress progress = handover.progress[thread()];
    shared_.handover_pipeline.release_after_loads(handover_state_);
    softmax.follow(progress, o);
    return p;
  }

  template <typename Tile>
  __device__ __forceinline__ void add_values(Fragment<kChannels>& o, Weights& p, const Tile& values,
                                             int live_keys) const {
    issue_pv<kDType>(o, p, values.template slice<kChannels>(index_), live_keys);
    wgmma_wait<0>(o);
  }

  const Run& run_;
  Shared& shared_;
  int index_;
  PipelineState<1> q_state_;
  PipelineState<1> handover_state_;
  typename Shared::KvState k_state_;
  typename Shared::KvState v_state_;
};

}  // namespace cascadekv::cuda::hopper
