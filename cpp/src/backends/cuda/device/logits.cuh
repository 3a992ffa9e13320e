// The soft cap, ALiBi and the mask, which apply in that order to logits in natural units.
#pragma once

#include "backends/cuda/device/rows.cuh"
#include "contract/softmax.h"

namespace cascadekv::cuda {

class SoftCap {
 public:
  /// Not __fdividef, which returns 0 for a divisor past 2^126. The inverse of such a cap is subnormal, but
  /// still has 21 bits.
  __device__ explicit SoftCap(float cap) : cap_(cap), inverse_(1.0F / cap) {}

  [[nodiscard]] __device__ float apply(float logit) const { return cap_ * tanhf(logit * inverse_); }

  /// Most logits are far below the cap, where tanh is close to a short polynomial.
  [[nodiscard]] __device__ bool is_small(float logit) const { return fabsf(logit) * inverse_ <= 0.7F; }

  /// A minimax fit, with a relative error of 2^-21.
  [[nodiscard]] __device__ float apply_to_small(float logit) const {
    const float square = (logit * inverse_) * (logit * inverse_);
    const float higher = fmaf(fmaf(0.013981962F, square, -0.051057708F), square, 0.13288839F);
    return logit * fmaf(fmaf(higher, square, -0.3333118F), square, 1);
  }

  /// As accurate for any logit. Those that are not small take tanh(x) = 1 - 2 / (e^2x + 1).
  [[nodiscard]] __device__ float apply_quickly(float logit) const {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(fast_exp2(logit * inverse_ * (2 * kLog2E)) + 1));
    return is_small(logit) ? apply_to_small(logit) : cap_ * fmaf(-2, inverse, 1);
  }

  /// The derivative, where the result is `capped`.
  [[nodiscard]] __device__ float slope_at(float capped) const {
    return (1 - capped * inverse_) * (1 + capped * inverse_);
  }

 private:
  float cap_;
  float inverse_;
};

/// One row's bias, which is linear in the distance to the key. The run must have slopes.
class Alibi {
 public:
  __device__ Alibi(const AttendArguments& arguments, const Row& row)
      : slope_(row.is_padding() ? 0.0F : arguments.alibi_slopes[row.head]), position_(row.query.position) {}

  [[nodiscard]] __device__ float apply(float logit, int key) const {
    return fmaf(slope_, static_cast<float>(key - position_), logit);
  }

 private:
  float slope_;
  int32_t position_;
};

/// One row of the mask, which covers the last keys of the row's request. With no mask, it covers no key.
class MaskRow {
 public:
  __device__ MaskRow(const AttendArguments& arguments, const Row& row)
      : mask_(arguments.mask),
        key_begin_(begin_of(arguments, row)),
        key_end_(row.query.request_end),
        key_zero_(mask_.offset(row.query.row, row.head) - (key_end_ - arguments.mask_columns)) {}

  /// The first key that it covers.
  static __device__ int32_t begin_of(const AttendArguments& arguments, const Row& row) {
    if (arguments.mask.data == nullptr || row.is_padding()) return INT32_MAX;
    return static_cast<int32_t>(max(row.query.request_end - arguments.mask_columns, int64_t{0}));
  }

  [[nodiscard]] __device__ bool covers(int key) const { return key_begin_ <= key && key < key_end_; }
  [[nodiscard]] __device__ bool covers_some(int begin, int end) const {
    return key_begin_ < end && begin < key_end_;
  }

  /// Starts to fetch the first of these keys that it covers. L2 is coherent, so this need not follow the PDL
  /// wait.
  __device__ void prefetch(int begin, int end) const {
    if (!covers_some(begin, end)) return;
    const int64_t offset = (key_zero_ + max(begin, key_begin_)) * size_of(mask_.dtype);
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const std::byte*>(mask_.data) + offset));
  }

  /// The mask must be boolean.
  [[nodiscard]] __device__ bool hides(int key) const {
    return covers(key) && static_cast<const std::uint8_t*>(mask_.data)[key_zero_ + key] == 0;
  }

  /// The mask must be additive. Branches on its dtype once, and calls action(biased), where biased(logit,
  /// key) is the new logit.
  template <typename Action>
  __device__ __forceinline__ void visit_biases(Action action) const {
    const auto call = [&](const auto* mask, auto to_float) {
      action([&, row = mask + key_zero_](float logit, int key) {
        return covers(key) ? add_bias(logit, to_float(row[key])) : logit;
      });
    };
    if (mask_.dtype == DType::float32) {
      call(static_cast<const float*>(mask_.data), [](float bias) { return bias; });
    } else {
      call(static_cast<const std::uint16_t*>(mask_.data), [&](std::uint16_t bits) {
        return mask_.dtype == DType::float16 ? __half2float(__ushort_as_half(bits))
                                             : __uint_as_float(bits << 16);
      });
    }
  }

 private:
  const RowsView& mask_;
  int32_t key_begin_;
  int32_t key_end_;
  int64_t key_zero_;  // The offset in the mask that key 0 would have.
};

}  // namespace cascadekv::cuda
