// Products of tiled matrices on the dot products of AVX512-BF16.
#pragma once

#include "backends/cpu/simd/pair_operands.h"

namespace cascadekv::cpu {
namespace {

class DotMultiplier : VectorMath<Avx512> {
 public:
  static constexpr int32_t kStrip = 8;  ///< Rows that share each load of the right operand.

  template <int /*kMaxPartSum*/, typename OnStep>
  static void multiply(const Product& product, TiledMatrix<1> left, TiledMatrix<1> right, OnStep on_step) {
    for (int32_t index = 0; index < product.columns / kTileSide; index += 2) {
      for (int32_t step = 0; step < product.steps; ++step) on_step();
      for (int32_t row = 0; row < product.rows; row += kStrip) {
        multiply_strip(product.data + row * product.pitch + index * kTileSide, product,
                       left.tile(row / kTileSide, 0, 0) + row % kTileSide * kTileSide, right.from(index, 0));
      }
    }
  }

 private:
  static Floats add_dots(Floats sums, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
  }

  /// kStrip rows by two tiles of columns.
  [[gnu::noinline]] static void multiply_strip(float* corner, const Product& product, const float* left,
                                               TiledMatrix<1> right) {
    Floats sums[kStrip][2]{};
    for (int32_t step = 0; step < product.steps; ++step, left += kTileWords) {
#pragma GCC unroll 1
      for (int64_t pair = 0; pair < kTileSide; ++pair) {
        const Floats low = load(right.tile(0, step, 0) + pair * kTileSide);
        const Floats high = load(right.tile(1, step, 0) + pair * kTileSide);
#pragma GCC unroll 8
        for (int row = 0; row < kStrip; ++row) {
          const Floats word = broadcast(left[row * kTileSide + pair]);
          sums[row][0] = add_dots(sums[row][0], word, low);
          sums[row][1] = add_dots(sums[row][1], word, high);
        }
      }
    }
    const int64_t pitch = product.pitch;
#pragma GCC unroll 8
    for (int row = 0; row < kStrip; ++row) {
      store(corner + row * pitch, sums[row][0]);
      store(corner + row * pitch + kTileSide, sums[row][1]);
    }
  }
};

}  // namespace
}  // namespace cascadekv::cpu
