// The float32 matrix product of the wide kernels. A panel is a matrix that is one or two vectors wide.
#pragma once

#include "backends/cpu/simd/vector_math.h"

namespace cascadekv::cpu {

template <typename Isa, int kVectors>
class PanelProduct : VectorMath<Isa> {
  using Math = VectorMath<Isa>;
  using Floats = typename Isa::Floats;
  using Math::broadcast, Math::kLanes, Math::load, Math::multiply_add, Math::store;

 public:
  /// The height of a register block. 6 x 2 sums and their operands fill sixteen vector registers. Above 8,
  /// the operands' addresses would not fit in the scalar registers.
  static constexpr int kStrip = kVectors == 1 || Isa::kRegisters > 16 ? 8 : 6;

  /// A matrix whose elements are broadcast one at a time.
  struct Scalars {
    const float* data;
    int64_t row_stride;
    int64_t depth_stride;
  };

  /// result [rows, width] = left [rows, depth] x right [depth, width]. If kAdds, plus the old result times
  /// `rescales` [kVectors]. Calls on_strip() before each register block.
  template <bool kAdds, typename OnStrip>
  static void multiply(float* result, int32_t rows, Scalars left, const float* right, int32_t depth,
                       const Floats* rescales, OnStrip on_strip) {
    int32_t row = 0;
    const auto strips = [&]<int kRows>(std::integral_constant<int, kRows>) {
      for (; row + kRows <= rows; row += kRows) {
        on_strip();
        const Scalars strip{left.data + row * left.row_stride, left.row_stride, left.depth_stride};
        multiply_strip<kRows, kAdds>(result + row * kVectors * kLanes, strip, right, depth, rescales);
      }
    };
    strips(std::integral_constant<int, kStrip>{});
    strips(std::integral_constant<int, 4>{});
    strips(std::integral_constant<int, 2>{});
    strips(std::integral_constant<int, 1>{});
  }

 private:
  template <int kRows, bool kAdds>
  [[gnu::always_inline]] static void multiply_strip(float* result, Scalars left, const float* right,
                                                    int32_t depth, const Floats* rescales) {
    Floats sums[kRows][kVectors]{};
    for (int32_t step = 0; step < depth; ++step, left.data += left.depth_stride) {
      Floats columns[kVectors];
      for (int half = 0; half < kVectors; ++half, right += kLanes) columns[half] = load(right);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Floats scalar = broadcast(left.data[row * left.row_stride]);
        for (int half = 0; half < kVectors; ++half) {
          sums[row][half] = multiply_add(scalar, columns[half], sums[row][half]);
        }
      }
    }
#pragma GCC unroll 16
    for (int index = 0; index < kVectors * kRows; ++index) {
      float* target = result + index * kLanes;
      const Floats sum = sums[index / kVectors][index % kVectors];
      store(target, kAdds ? multiply_add(load(target), rescales[index % kVectors], sum) : sum);
    }
  }
};

}  // namespace cascadekv::cpu
