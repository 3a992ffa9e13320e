// One thread's share of an n-way merge: a vector of one head's channels, over some of a row's sets.
#pragma once

#include "backends/cuda/device/rows.cuh"

namespace cascadekv::cuda {

/// Values weighted by 2^(lse - peak).
template <int kWidth>
struct RunningMerge {
  float peak = -kInfinity;
  float total = 0;
  float sums[kWidth] = {};

  /// Returns the shift that new weights take.
  __device__ float raise_peak(float candidate) {
    const float raised = fmaxf(peak, candidate);
    const float decay = fast_exp2(peak - shift_for(raised));
    peak = raised;
    total *= decay;
#pragma unroll
    for (float& sum : sums) sum *= decay;
    return shift_for(raised);
  }

  /// Adds sets whose LSEs are in base 2. The values of an empty one are not read.
  template <typename Values, int kBatch>
  __device__ __forceinline__ void add(const Values (&values)[kBatch], const float (&lse)[kBatch]) {
    float highest = -kInfinity;
#pragma unroll
    for (const float one : lse) highest = fmaxf(highest, one);
    const float shift = raise_peak(highest);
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
