// Stages float8 rows of K or V in shared memory, and widens them into a 16-bit tile.
#pragma once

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
      pair =
          pack_pair<kDType>(__half2float(__ushort_as_half(pair)), __half2float(__ushort_as_half(pair >> 16)));
    }
  }
  return {pairs[0], pairs[1]};
}

/// A warp's kCount rows in shared memory. A lane widens just what it fetched, so it waits for no other.
template <int kCount, int kDim>
class Float8Rows {
  static constexpr int kRowLanes = kDim / 16;
  static constexpr int kPassRows = kWarpSize / kRowLanes;
  static constexpr int kPasses = kCount / kPassRows;

 public:
  /// Starts the copies. Lane i knows the source of row i. A null source, and channels from `dim` on, give
  /// zeros.
  __device__ __forceinline__ void fetch(const void* source, int dim) {
    unsigned long long from[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      from[pass] = __shfl_sync(kAllLanes, reinterpret_cast<unsigned long long>(source), row(pass));
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_async(shared_address(&parts_[pass][lane()]), from[pass] + 16 * part(),
                 from[pass] != 0 && 16 * part() < dim);
    }
  }

  /// Once the copies have landed.
  template <DType kDType, int kRows>
  __device__ __forceinline__ void widen(SharedTile<kRows, kDim>& tile, int first_row) const {
    // A lane has two chunks of a row. Half of the lanes take their second first, which avoids bank conflicts.
    const int flip = (part() / 4 ^ lane() / 8) % 2;
    const int first_offset = tile.offset(row(0), 2 * part() + flip);
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      uint2 narrow[kPasses];  // Loaded first, since the compiler cannot rule out that the stores alias them.
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) narrow[pass] = parts_[pass][lane()].items[flip ^ turn];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint2 low = widen_four<kDType>(narrow[pass].x);
        const uint2 high = widen_four<kDType>(narrow[pass].y);
        const int swizzled = first_offset ^ 16 * (turn ^ pass * kPassRows % 8);
        *reinterpret_cast<uint4*>(tile.bytes + swizzled + (first_row + pass * kPassRows) * tile.kRowBytes) = {
            low.x, low.y, high.x, high.y};
      }
    }
  }

 private:
  static __device__ int lane() { return threadIdx.x % kWarpSize; }
  static __device__ int part() { return threadIdx.x % kRowLanes; }
  static __device__ int row(int pass) { return pass * kPassRows + lane() / kRowLanes; }

  Vector<uint2, 2> parts_[kPasses][kWarpSize];
};

}  // namespace cascadekv::cuda
