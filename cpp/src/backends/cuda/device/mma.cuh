// The two products of attention as mma.sync: matrix products of a warp, over SharedTiles.
#pragma once

#include "backends/cuda/device/fragment.cuh"
#include "backends/cuda/device/shared_tile.cuh"

namespace cascadekv::cuda {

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

/// The address `chunks` further along a row, for an even number. `address` is of the row's chunk 0 or 1.
template <typename Tile>
__device__ __forceinline__ uint32_t along_row(uint32_t address, int chunks) {
  return (address ^ chunks % 8 * 16) + chunks / 8 * Tile::kPanelBytes;
}

/// S = Q K^T, for the first rows and keys of the tiles. Each load of K serves all the blocks of 16 rows.
template <DType kDType, int kKeys, int kBlocks, int kTileRows, int kTileKeys, int kQkDim>
__device__ __forceinline__ void multiply_qk(Fragment<kKeys> (&s)[kBlocks],
                                            const SharedTile<kTileRows, kQkDim>& q,
                                            const SharedTile<kTileKeys, kQkDim>& k) {
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t q_row = unhoisted(q.address(lane % 16, lane / 16));
  const uint32_t k_row = unhoisted(k.address(lane / 16 * 8 + lane % 8, lane / 8 % 2));
#pragma unroll
  for (Fragment<kKeys>& block : s) block = {};
#pragma unroll
  for (int chunk = 0; chunk < kQkDim / 8; chunk += 2) {
    uint32_t left[kBlocks][4];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      load_matrices<false>(left[block], along_row<SharedTile<kTileRows, kQkDim>>(q_row, chunk) +
                                            kMmaRows * block * q.kRowBytes);
    }
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t right[4];
      load_matrices<false>(right, along_row<SharedTile<kTileKeys, kQkDim>>(k_row, chunk) + key * k.kRowBytes);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        multiply_add<kDType>(s[block].values + key / 2, left[block], right);
        multiply_add<kDType>(s[block].values + key / 2 + 4, left[block], right + 2);
      }
    }
  }
}

/// O += P V, over the groups of 16 keys that hold the first `live_keys`.
template <DType kDType, int kKeys, int kBlocks, int kTileKeys, int kVDim>
__device__ __forceinline__ void add_pv(Fragment<kVDim> (&o)[kBlocks],
                                       const PackedFragment<kKeys> (&p)[kBlocks],
                                       const SharedTile<kTileKeys, kVDim>& v, int live_keys = kKeys) {
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t v_row = unhoisted(v.address(lane % 16, lane / 16));
#pragma unroll
  for (int key = 0; key < kKeys; key += 16) {
    if (key > 0 && key >= live_keys) break;
#pragma unroll
    for (int chunk = 0; chunk < kVDim / 8; chunk += 2) {
      uint32_t right[4];
      load_matrices<true>(right, along_row<SharedTile<kTileKeys, kVDim>>(v_row, chunk) + key * v.kRowBytes);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        multiply_add<kDType>(o[block].values + 4 * chunk, p[block].pairs + key / 4, right);
        multiply_add<kDType>(o[block].values + 4 * chunk + 4, p[block].pairs + key / 4, right + 2);
      }
    }
  }
}

}  // namespace cascadekv::cuda
