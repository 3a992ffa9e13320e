// Keeps the sums over any number of keys accurate.
//
// Each key that is added to a float32 accumulator loses a little, in proportion to the accumulator's size,
// and tensor cores truncate, so their losses never cancel. A kernel therefore accumulates only a span of some
// thousand keys at a time. After each span it moves its accumulators into a carry in local memory, and before
// its last step it takes the carry back. A work item of one span never touches the carry.
#pragma once

#include "backends/cuda/device/elements.cuh"

namespace cascadekv::cuda {

/// On tensor cores, adding a key truncates up to 2^-25 of an accumulator, and twice that before sm_90. So a
/// span loses at most 2^-11 in float16, and 2^-9 in bfloat16, whose accuracy bound is eight times as wide.
constexpr int span_keys(DType dtype) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
  return dtype == DType::float16 ? 8192 : 32768;
#else
  return dtype == DType::float16 ? 16384 : 65536;
#endif
}

/// Which of an item's spans has ended.
struct SpanEnd {
  bool is_first;
  bool is_last;
};

/// Comes before the step at `key`, and calls carry(SpanEnd) if a span has ended. Spans are counted from the
/// item's own first step, so that a result does not depend on the rest of the batch.
template <int kSpanKeys, int kStepKeys, typename Action>
__device__ __forceinline__ void if_span_ends(int first_key, int key, int key_end, Action carry) {
  static_assert(kSpanKeys % kStepKeys == 0);
  const unsigned done = key - first_key;
  if (done < kSpanKeys) [[likely]] {
    return;
  }
  const SpanEnd end{.is_first = done == kSpanKeys, .is_last = key + kStepKeys >= key_end};
  if (end.is_last ? !end.is_first : done % kSpanKeys == 0) carry(end);
}

/// Four accumulators, or one number for the row of each.
using Quad = Vector<float, 4>;

/// What one thread has summed over the earlier spans, for its kCount accumulators and its row sums. It is
/// indexed at run time, which puts it in local memory, along with any object that has it as a member.
template <int kCount>
class Carry {
 public:
  /// Accumulator i and row sum i % 4 add up weights 2^(logit + offsets[i % 4]).
  __device__ __forceinline__ void exchange(float (&accumulators)[kCount], Quad& row_sums, Quad offsets,
                                           SpanEnd end) {
    Quad factors;
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const float offset = offsets.items[lane];
      const float earlier = end.is_first ? offset : offsets_.items[lane];
      factors.items[lane] = offset == earlier ? 1.0F : fast_exp2(offset - earlier);
    }
    offsets_ = offsets;
    add(row_sums_, row_sums, factors, end);
    // The accumulators pass through local memory as well. Adding in their registers would need unrolled
    // code, and so many spare registers that the main loop would spill.
#pragma unroll
    for (int first = 0; first < kQuads; first += kBatch) {
#pragma unroll
      for (int index = 0; index < 4 * kBatch; ++index)
        batch_[index / 4].items[index % 4] = accumulators[4 * first + index];
#pragma unroll 1
      for (int quad = 0; quad < kBatch; quad += kInFlight) add_several(first + quad, quad, factors, end);
#pragma unroll
      for (int index = 0; index < 4 * kBatch; ++index)
        accumulators[4 * first + index] = batch_[index / 4].items[index % 4];
    }
  }

 private:
  static constexpr int kQuads = kCount / 4;
  /// Keeps a thread's stack under the 1 KB that CUDA reserves by default.
  static constexpr int kBatch = kQuads / 2;
  /// Quads that one pass of the rolled loop adds.
  static constexpr int kInFlight = 2;

  /// Kahan summation: the accumulator restarts from the addition's rounding error, so nothing is lost however
  /// many spans there are. After the last span it gets the whole sum instead.
  static __device__ __forceinline__ void add(Quad& carry, Quad& accumulators, Quad factors, SpanEnd end) {
    const float moved = end.is_last ? 0.0F : 1.0F;
    Quad sums{};
    if (!end.is_first) sums = carry;
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const float earlier = __fmul_rn(sums.items[lane], factors.items[lane]);
      sums.items[lane] = earlier + accumulators.items[lane];
      accumulators.items[lane] += fmaf(-moved, sums.items[lane], earlier);
    }
    if (!end.is_last) carry = sums;
  }

  __device__ __forceinline__ void add_several(int carried, int batched, Quad factors, SpanEnd end) {
#pragma unroll
    for (int quad = 0; quad < kInFlight; ++quad) {
      Quad accumulators = batch_[batched + quad];
      add(sums_[carried + quad], accumulators, factors, end);
      batch_[batched + quad] = accumulators;
    }
  }

  Quad sums_[kQuads];
  Quad row_sums_;
  Quad offsets_;  // Those that the sums are scaled by.
  Quad batch_[kBatch];
};

}  // namespace cascadekv::cuda
