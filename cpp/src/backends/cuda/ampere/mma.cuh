// The two products of attention as mma.sync: matrix products of a warp, over SharedTiles.
#pragma once

#include "backends/cuda/ampere/traits.h"
#include "backends/cuda/device/fragment.cuh"
#include "backends/cuda/device/shared_tile.cuh"

namespace cascadekv::cuda::ampere {

/// Four 8 x 8 matrices, whose rows lanes 0-7, 8-15, 16-23 and 24-31 address.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t address) {
#define CASCADEKV_LDMATRIX(modifier)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                           \
               : "r"(address)                                                                 \
               : "memory")
  if constexpr (kTransposed) {
    CASCADEKV_LDMATRIX(".trans");
  } else {
    CASCADEKV_LDMATRIX("");
  }
#undef CASCADEKV_LDMATRIX
}

/// sums [16, 8] += left [16, 16] x right [16, 8]
template <DType kDType>
__device__ __forceinline__ void multiply_add(float* sums, const uint32_t* left, const uint32_t* right) {
#define CASCADEKV_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if constexpr (kDType == DType::float16) {
    CASCADEKV_MMA("f16");
  } else {
    CASCADEKV_MMA("bf16");
  }
#undef CASCADEKV_MMA
}

/// S = Q K^T, for the warp's rows.
template <DType kDType, int kKeys, int kQkDim>
__device__ __forceinline__ Fragment<kKeys> multiply_qk(const SharedTile<kTileRows, kQkDim>& q, int first_row,
                                                       const SharedTile<kKeys, kQkDim>& k) {
  const int lane = threadIdx.x % kWarpSize;
  Fragment<kKeys> s{};
#pragma unroll
  for (int chunk = 0; chunk < kQkDim / 8; chunk += 2) {
    uint32_t left[4];
    load_matrices<false>(left, q.address(first_row + lane % 16, chunk + lane / 16));
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t right[4];
      load_matrices<false>(right, k.address(key + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
      multiply_add<kDType>(s.values + key / 2, left, right);
      multiply_add<kDType>(s.values + key / 2 + 4, left, right + 2);
    }
  }
  return s;
}

/// O += P V
template <DType kDType, int kKeys, int kVDim>
__device__ __forceinline__ void add_pv(Fragment<kVDim>& o, const PackedFragment<kKeys>& p,
                                       const SharedTile<kKeys, kVDim>& v) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
    for (int chunk = 0; chunk < kVDim / 8; chunk += 2) {
      uint32_t right[4];
      load_matrices<true>(right, v.address(key + lane % 16, chunk + lane / 16));
      multiply_add<kDType>(o.values + 4 * chunk, p.pairs + key / 4, right);
      multiply_add<kDType>(o.values + 4 * chunk + 4, p.pairs + key / 4, right + 2);
    }
  }
}

}  // namespace cascadekv::cuda::ampere
