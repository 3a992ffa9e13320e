// A consumer warpgroup: 64 rows of a task, from scores to stored results.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/block.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

namespace cascadekv::cuda::hopper {

template <DType kDType, typename Shared, bool kMayEdit>
class Consumer {
  static constexpr int kDim = Shared::kDim;
  static constexpr int kKeys = Shared::kKeys;
  /// A task of no more keys than this scores just that many, where the kernel has room for the code.
  static constexpr int kFewKeys = 32;

 public:
  __device__ Consumer(const Run& run, Shared& shared, int group)
      : run_(run), shared_(shared), group_(group) {}

  __device__ __forceinline__ void run_tasks() {
    shared_.for_each_assignment([&](const Assignment& assignment) {
      // Through a shuffle, the compiler knows that these steer the whole warp alike.
      const int first_key = uniform(assignment.first_key());
      const int key_end = uniform(assignment.task.item.key_end);
      const int groups = uniform(assignment.groups);
      if ((groups >> group_ & 1) == 0) {
        pass_over(first_key, key_end);
      } else {
        attend(assignment, first_key, key_end, groups == Assignment::kBoth);
      }
    });
  }

 private:
  static __device__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

  /// While the tensor cores add one step's values, the next step's scores are surveyed.
  __device__ __forceinline__ void attend(const Assignment& assignment, int first_key, int key_end,
                                         bool takes_turns) {
    const int warp = threadIdx.x / kWarpSize % kGroupWarps;
    const int halves_in_warp = assignment.is_thin() ? 1 : 2;
    const int first_row = assignment.first_row(group_) + 8 * halves_in_warp * warp;
    const int halves = uniform(first_row < assignment.task.rows() ? halves_in_warp : 0);
    const auto is_gathered = [&](int key) {
      return Shared::kFeed != Feed::boxes || !assignment.has_whole_granules(key, kKeys);
    };
    OnlineSoftmax<kMayEdit> softmax(run_, assignment.task, first_row, halves);
    PackedFragment<kKeys> weights{};
    Fragment<kDim> sums{};
    wait_for_earlier_kernels();
    softmax.read_scales(assignment.task.slice.kv_head);
    if (takes_turns && group_ == 1) pass_turn();

    shared_.query_rings[group_].wait_until_filled(query_);
    const auto score_first_keys = [&](auto& scores) {
      wait_for(shared_.key_ring, key_, true);
      if (takes_turns) wait_for_turn();
      start_scores<kDType>(scores, shared_.queries[group_], shared_.keys[key_.slot]);
      if (takes_turns) pass_turn();
      end_scores<0>(scores, first_key + kKeys >= key_end);
      softmax.survey(scores, first_key);
    };
    if (!kMayEdit && key_end - first_key <= kFewKeys) {
      Fragment<kFewKeys> scores;
      score_first_keys(scores);
      softmax.template weigh<kDType>(scores, weights, sums);
    } else {
      Fragment<kKeys> scores;
      score_first_keys(scores);
#pragma unroll 1
      while (true) {
        softmax.template weigh<kDType>(scores, weights, sums);
        if (first_key + kKeys >= key_end) break;
        first_key += kKeys;
        wait_for(shared_.key_ring, key_, is_gathered(first_key));
        if (takes_turns) wait_for_turn();
        start_scores<kDType>(scores, shared_.queries[group_], shared_.keys[key_.slot]);
        wait_for(shared_.value_ring, value_, is_gathered(first_key - kKeys));
        start_sums<kDType>(sums, weights, shared_.values[value_.slot], kKeys);
        if (takes_turns) pass_turn();
        end_scores<1>(scores, first_key + kKeys >= key_end);
        softmax.survey(scores, first_key);
        end_sums(sums);
      }
    }

    wait_for(shared_.value_ring, value_, is_gathered(first_key));
    if (takes_turns) wait_for_turn();
    start_sums<kDType>(sums, weights, shared_.values[value_.slot], key_end - first_key);
    if (takes_turns && group_ == 0) pass_turn();
    end_sums(sums);
    softmax.template store<kDType>(sums);
  }

  /// Lets the other warpgroup's tiles go by.
  __device__ __forceinline__ void pass_over(int first_key, int key_end) {
    for (; first_key < key_end; first_key += kKeys) {
      shared_.key_ring.wait_until_filled(key_);
      shared_.key_ring.release(key_);
      shared_.value_ring.wait_until_filled(value_);
      shared_.value_ring.release(value_);
    }
  }

  template <typename Ring>
  static __device__ __forceinline__ void wait_for(const Ring& ring, typename Shared::Stage stage,
                                                  bool is_gathered) {
    ring.wait_until_filled(stage);
    // Gathers are ordinary writes, which the tensor cores' own path to shared memory must be told of.
    if (is_gathered) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  template <int kPending, int kColumns>
  __device__ __forceinline__ void end_scores(Fragment<kColumns>& scores, bool is_last) {
    finish_product<kPending>(scores);
    shared_.key_ring.release(key_);
    if (is_last) shared_.query_rings[group_].release(query_);
  }

  __device__ __forceinline__ void end_sums(Fragment<kDim>& sums) {
    finish_product<0>(sums);
    shared_.value_ring.release(value_);
  }

  // On a wide task the warpgroups start their products in turn, so that one's softmax hides behind the
  // other's.
  __device__ void wait_for_turn() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(kConsumerGroups * kGroupThreads) : "memory");
  }
  __device__ void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - group_), "n"(kConsumerGroups * kGroupThreads) : "memory");
  }

  const Run& run_;
  Shared& shared_;
  int group_;
  Cursor<1> query_;
  typename Shared::Stage key_;
  typename Shared::Stage value_;
};

}  // namespace cascadekv::cuda::hopper
