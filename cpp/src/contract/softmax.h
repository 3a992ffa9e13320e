// The scalar rules of softmax states that back ends share. Scores and LSEs here are in base 2.
#pragma once

#include <cmath>

#include "contract/common.h"

namespace cascadekv {

/// A stored LSE in base 2. Either infinity marks an empty state.
CASCADEKV_HOST_DEVICE inline float incoming_lse(float lse, float to_log2) {
  return lse == kInfinity ? -kInfinity : lse * to_log2;
}

/// What to subtract from scores whose maximum is `peak`: with no visible key, -inf - -inf must not arise.
CASCADEKV_HOST_DEVICE inline float shift_for(float peak) { return peak == -kInfinity ? 0.0F : peak; }

/// A natural-log score after an additive mask.
CASCADEKV_HOST_DEVICE inline float add_bias(float score, float bias) {
  return bias <= kHiddenBias ? -kInfinity : score + bias;
}

/// On a GPU this is one instruction, whose error is within 2^-22 plus the rounding of its result.
CASCADEKV_HOST_DEVICE inline float quick_log2(float value) {
#ifdef __CUDA_ARCH__
  return __log2f(value);
#else
  return log2f(value);
#endif
}

struct Normalizer {
  float factor;  ///< Turns the weighted sum of values into the output.
  float lse;
};

/// Finishes a row whose weights 2^(score - shift) add up to `total`. NaN passes through.
CASCADEKV_HOST_DEVICE inline Normalizer normalize(float shift, float total, float sink = -kInfinity) {
  if (total == 0.0F) return {0.0F, sink};
  const float lse = shift + quick_log2(total);
  if (sink == -kInfinity) return {1.0F / total, lse};
  const float peak = fmaxf(lse, sink);
  const float keys = exp2f(lse - peak);
  const float both = keys + exp2f(sink - peak);
  return {keys / (both * total), peak + quick_log2(both)};
}

}  // namespace cascadekv
