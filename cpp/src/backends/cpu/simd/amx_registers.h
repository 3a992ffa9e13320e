// The AMX instructions. GCC's intrinsics take no template argument, and do not say what memory they read.
#pragma once

#include "backends/cpu/simd/prelude.h"

namespace cascadekv::cpu {

/// Sets up the thread's eight tile registers as 16 rows of 64 bytes, and frees them at the end.
class TileRegisters {
 public:
  TileRegisters() {
    struct alignas(64) Configuration {
      std::uint8_t palette[16] = {1};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kConfiguration;
    asm volatile("ldtilecfg %0" ::"m"(kConfiguration));
  }
  ~TileRegisters() { asm volatile("tilerelease"); }
  TileRegisters(const TileRegisters&) = delete;
  TileRegisters& operator=(const TileRegisters&) = delete;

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
  static void stream(const void* source) {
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

}  // namespace cascadekv::cpu
