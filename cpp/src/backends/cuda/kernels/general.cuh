// What the general kernels of the forward and the backward pass have in common.
#pragma once

#include "backends/cuda/device/elements.cuh"
#include "backends/cuda/kernels/general_traits.h"

namespace cascadekv::cuda::general {

inline constexpr int kMaxQkChunks = ceil_div(kMaxQkDim, kChunkChannels);
inline constexpr int kMaxVChunks = ceil_div(kMaxVDim, kChunkChannels);
inline constexpr int kPitch = kChunkChannels + 4;  // Lanes that read different keys hit different banks.
static_assert(kKeysPerStep == kWarpSize && kChunkChannels == 4 * kWarpSize);

template <typename Combine>
__device__ float across_warp(float value, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

inline __device__ float element(const RowsView& rows, int32_t row, int32_t head, int channel = 0) {
  return load_float(rows.data, rows.dtype, rows.offset(row, head) + channel);
}

}  // namespace cascadekv::cuda::general
