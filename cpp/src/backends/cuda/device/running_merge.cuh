// One thread's share of an n-way merge: a vector of one head's channels, over some of a row's sets.
#pragma once

#include "backends/cuda/device/epilogue.cuh"

namespace cascadekv::cuda {

/// An online softmax over LSEs: `sums` adds values weighted by 2^(lse - max_lse), and `total` those weights.
template <int kWidth>
struct RunningMerge {
  float max_lse = -kInfinity;
  float total = 0;
  float sums[kWidth] = {};

  /// Returns the shift that new weights take.
  __device__ float raise_max(float candidate) {
    const float raised = fmaxf(max_lse, candidate);
    const float factor = fast_exp2(max_lse - shift_for(raised));
    max_lse = raised;
    total *= factor;
#pragma unroll
    for (float& sum : sums) sum *= factor;
    return shift_for(raised);
  }

  /// Adds sets whose LSEs are in base 2. The values of an empty one are not read.
  template <typename Values, int kBatch>
  __device__ __forceinline__ void add(const Values (&values)[kBatch], const float (&lse)[kBatch]) {
    float highest = -kInfinity;
#pragma unroll
    for (const float one : lse) highest = fmaxf(highest, one);
    const float shift = raise_max(highest);
#pragma unroll
    for (int set = 0; set < kBatch; ++set) {
      if (lse[set] == -kInfinity) continue;
      const float weight = fast_exp2(lse[set] - shift);
      total += weight;
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane) sums[lane] = fmaf(weight, values[set][lane], sums[lane]);
    }
  }
};

}  // namespace cascadekv::cuda
