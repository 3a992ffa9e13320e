// A consumer warpgroup: 64 rows of a task, from scores to stored results.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/block.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

namespace cascadekv::cuda::hopper {

template <DType kDType, int kDim, bool kMayEdit>
class Consumer {
  static constexpr int kKeys = Shared<kDim>::kKeys;

 public:
  __device__ Consumer(const Run& run, Shared<kDim>& shared, int group)
      : run_(run), shared_(shared), group_(group) {}

  __device__ __forceinline__ void run_tasks() {
    shared_.for_each_assignment([&](const Assignment& assignment) {
      // Through a shuffle, the compiler knows that these steer the whole warp alike.
      const int first_key = uniform(assignment.first_key());
      const int key_end = uniform(assignment.task.item.key_end);
      const int groups = uniform(assignment.groups);
      if ((groups >> group_ & 1) != 0) {
        attend(assignment, first_key, key_end, groups == Assignment::kBoth);
      } else {
        pass_over(first_key, key_end);
      }
    });
  }

 private:
  static __device__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

  /// While the tensor cores add one step's values, the softmax of the next runs beside them.
  __device__ __forceinline__ void attend(const Assignment& assignment, int first_key, int key_end,
                                         bool takes_turns) {
    const int warp = threadIdx.x / kWarpSize % kGroupWarps;
    OnlineSoftmax<kMayEdit> softmax(run_, assignment.task, assignment.first_row(group_) + 16 * warp);
    Fragment<kKeys> scores;
    PackedFragment<kKeys> weights;
    Fragment<kDim> sums{};
    wait_for_earlier_kernels();
    if (takes_turns && group_ == 1) pass_turn();

    shared_.query_rings[group_].wait_until_filled(query_);
    begin_scores(scores, takes_turns, true);
    if (takes_turns) pass_turn();
    end_scores<0>(scores, first_key + kKeys >= key_end);
    softmax.weigh(scores, first_key);
    weights.template pack<kDType>(scores);

    for (first_key += kKeys; first_key < key_end; first_key += kKeys) {
      begin_scores(scores, takes_turns, !assignment.is_boxed(first_key, kKeys));
      softmax.rescale(sums);
      begin_sums(sums, weights, kKeys, !assignment.is_boxed(first_key - kKeys, kKeys));
      if (takes_turns) pass_turn();
      end_scores<1>(scores, first_key + kKeys >= key_end);
      softmax.weigh(scores, first_key);
      end_sums(sums);
      weights.template pack<kDType>(scores);
    }

    softmax.rescale(sums);
    if (takes_turns) wait_for_turn();
    begin_sums(sums, weights, key_end - (first_key - kKeys), !assignment.is_boxed(first_key - kKeys, kKeys));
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

  __device__ __forceinline__ void begin_scores(Fragment<kKeys>& scores, bool takes_turns, bool is_gathered) {
    shared_.key_ring.wait_until_filled(key_);
    if (is_gathered) see_gathered_tiles();
    if (takes_turns) wait_for_turn();
    start_scores<kDType>(scores, shared_.queries[group_], shared_.keys[key_.slot]);
  }

  template <int kPending>
  __device__ __forceinline__ void end_scores(Fragment<kKeys>& scores, bool is_last) {
    finish_product<kPending>(scores);
    shared_.key_ring.release(key_);
    if (is_last) shared_.query_rings[group_].release(query_);
  }

  __device__ __forceinline__ void begin_sums(Fragment<kDim>& sums, PackedFragment<kKeys>& weights,
                                             int live_keys, bool is_gathered) {
    shared_.value_ring.wait_until_filled(value_);
    if (is_gathered) see_gathered_tiles();
    start_sums<kDType>(sums, weights, shared_.values[value_.slot], live_keys);
  }

  __device__ __forceinline__ void end_sums(Fragment<kDim>& sums) {
    finish_product<0>(sums);
    shared_.value_ring.release(value_);
  }

  /// Gathers are ordinary writes, which the tensor cores' own path to shared memory must be told of.
  static __device__ void see_gathered_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  // On a wide task the warpgroups start their products in turn, so that one's softmax hides behind the
  // other's.
  __device__ void wait_for_turn() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(kConsumerGroups * kGroupThreads) : "memory");
  }
  __device__ void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - group_), "n"(kConsumerGroups * kGroupThreads) : "memory");
  }

  const Run& run_;
  Shared<kDim>& shared_;
  int group_;
  Cursor<1> query_;
  typename Shared<kDim>::Stage key_;
  typename Shared<kDim>::Stage value_;
};

}  // namespace cascadekv::cuda::hopper
