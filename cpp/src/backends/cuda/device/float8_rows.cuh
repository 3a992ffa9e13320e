// Widens float8 rows of K or V from one tile in shared memory into another.
#pragma once

#include <algorithm>

#include "backends/cuda/device/shared_tile.cuh"

namespace cascadekv::cuda {

/// Two float8 numbers as float16, for cards that have no instruction for it.
__device__ __forceinline__ uint32_t widen_by_shifts(uint32_t narrow) {
  // Shifted into float16's fields, x reads as x * 2^-8, since the exponent biases are 7 and 15. NaN is the
  // only magnitude of all ones, so adding 1 to it carries into the bit that makes it a float16 NaN.
  const uint32_t spread = __byte_perm(narrow, 0, 0x1404);
  const uint32_t magnitudes = (spread & 0x7f007f00U) >> 1;
  const uint32_t nans = (magnitudes + 0x00800080U) & 0x40004000U;
  uint32_t pair;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(spread & 0x80008000U | magnitudes | nans), "r"(0x5c005c00U));
  return pair;
}

/// Four float8 numbers, widened exactly.
template <DType kDType>
__device__ __forceinline__ uint2 widen_four(uint32_t narrow) {
  uint32_t pairs[2];
#if __CUDA_ARCH__ >= 890
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, "
      "high;}"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(narrow));
#else
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) pairs[pair] = widen_by_shifts(narrow >> 16 * pair);
#endif
  if constexpr (kDType == DType::bfloat16) {
#pragma unroll
    for (uint32_t& pair : pairs) {
      const float2 wide = __half22float2(reinterpret_cast<const __half2&>(pair));
      pair = __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);  // Nothing is cut off.
    }
  }
  return {pairs[0], pairs[1]};
}

/// Two float8 channels count as one of 16 bits, so such a tile is filled like any other.
template <int kRows, int kDim>
using Float8Tile = SharedTile<kRows, std::max(64, kDim / 2)>;

/// A warp widens kCount rows from `first_row`, a multiple of 8. Adjacent lanes take adjacent rows, which the
/// swizzle keeps free of bank conflicts.
template <DType kDType, int kCount, int kRows, int kDim>
__device__ __forceinline__ void widen_rows(SharedTile<kRows, kDim>& wide,
                                           const Float8Tile<kRows, kDim>& narrow, int first_row) {
  constexpr int kOwnChunks = kDim / 16 * kCount / kWarpSize;
  constexpr int kBatch = std::min(kOwnChunks, 4);  // A batch fills at most a row of one panel.
  const int lane = threadIdx.x % kWarpSize;
  const int row = first_row + lane % kCount;
#pragma unroll 1
  for (int done = 0; done < kOwnChunks; done += kBatch) {
    const int first = lane / kCount * kOwnChunks + done;
    uint4 chunks[kBatch];  // Loaded first, since the compiler cannot rule out that the stores alias them.
#pragma unroll
    for (int chunk = 0; chunk < kBatch; ++chunk) {
      chunks[chunk] =
          *reinterpret_cast<const uint4*>(narrow.bytes + (narrow.offset(row, first) ^ 16 * chunk));
    }
#pragma unroll
    for (int half = 0; half < 2 * kBatch; ++half) {
      const uint4& chunk = chunks[half / 2];
      const uint2 low = widen_four<kDType>(half % 2 == 0 ? chunk.x : chunk.z);
      const uint2 high = widen_four<kDType>(half % 2 == 0 ? chunk.y : chunk.w);
      *reinterpret_cast<uint4*>(wide.bytes + (wide.offset(row, 2 * first) ^ 16 * half)) = {low.x, low.y,
                                                                                           high.x, high.y};
    }
  }
}

}  // namespace cascadekv::cuda
