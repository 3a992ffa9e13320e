// Products of tiled matrices on AMX.
#pragma once

#include "backends/cpu/simd/pair_operands.h"

namespace cascadekv::cpu {
namespace {

/// Sets up the thread's eight tile registers as 16 rows of 64 bytes, and frees them at the end.
class AmxMultiplier {
 public:
  AmxMultiplier() {
    struct alignas(64) Configuration {
      std::uint8_t palette[16] = {1};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kConfiguration;
    asm volatile("ldtilecfg %0" ::"m"(kConfiguration));
  }
  ~AmxMultiplier() { asm volatile("tilerelease"); }
  AmxMultiplier(const AmxMultiplier&) = delete;
  AmxMultiplier& operator=(const AmxMultiplier&) = delete;

  /// Adds up left part i times right part j for all i + j <= kMaxPartSum; the other products are too small to
  /// matter. Calls on_step() after each step.
  template <int kMaxPartSum, int kLeftParts, int kRightParts, typename OnStep>
  static void multiply(const Product& product, TiledMatrix<kLeftParts> left, TiledMatrix<kRightParts> right,
                       OnStep on_step) {
    // Registers 0 to 3 hold 2 x 2 tiles of sums, 4 and 5 the left operand, and 6 and 7 the right.
    const bool has_two_tile_rows = product.rows > kTileSide;
    const int64_t row_bytes = product.pitch * sizeof(float);
    for (int32_t index = 0; index < product.columns / kTileSide; index += 2) {
      zero<0>();
      zero<1>();
      zero<2>();
      zero<3>();
      for (int32_t step = 0; step < product.steps; ++step) {
#pragma GCC unroll 4
        for (int pair = 0; pair < kLeftParts * kRightParts; ++pair) {
          const int left_part = pair % kLeftParts;
          const int right_part = pair / kLeftParts;
          if (left_part + right_part > kMaxPartSum) continue;
          load<4>(left.tile(0, step, left_part));
          if (left_part == 0) load_non_temporal<6>(right.tile(index, step, right_part));
          multiply_add<0, 4, 6>();
          if (left_part == 0) load_non_temporal<7>(right.tile(index + 1, step, right_part));
          multiply_add<1, 4, 7>();
          if (!has_two_tile_rows) continue;
          load<5>(left.tile(1, step, left_part));
          multiply_add<2, 5, 6>();
          multiply_add<3, 5, 7>();
        }
        on_step();
      }
      float* corner = product.data + index * kTileSide;
      store<0>(corner, row_bytes);
      store<1>(corner + kTileSide, row_bytes);
      if (!has_two_tile_rows) continue;
      store<2>(corner + kTileSide * product.pitch, row_bytes);
      store<3>(corner + kTileSide * product.pitch + kTileSide, row_bytes);
    }
  }

 private:
  // GCC's intrinsics take no template argument, and do not say what memory they read.

  template <int kTile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }

  /// From 1,024 adjacent bytes.
  template <int kTile>
  static void load(const void* source) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(source), "r"(int64_t{64}), "i"(kTile) : "memory");
  }

  /// The same, for bytes that should not push others out of the first-level cache.
  template <int kTile>
  static void load_non_temporal(const void* source) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(source), "r"(int64_t{64}), "i"(kTile) : "memory");
  }

  template <int kTile>
  static void store(void* target, int64_t row_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(target), "r"(row_bytes), "i"(kTile) : "memory");
  }

  /// sums[i][j] += left[i][k] . right[k][j], of float32 sums and pairs of bfloat16.
  template <int kSums, int kLeft, int kRight>
  static void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
  }
};

}  // namespace
}  // namespace cascadekv::cpu
