// The products on mma.sync, for the kernels in device/ that both families share. They are done when they
// return.
#pragma once

#include "backends/cuda/ampere/mma.cuh"

namespace cascadekv::cuda::ampere {

struct Products {
  static constexpr auto kBackwardShapes = ampere::kBackwardShapes;
  static constexpr int kWideKeys = ampere::kWideKeys;
  static constexpr bool kNeedsIdleWarps = false;

  /// The first of this warp's rows, among its warpgroup's 64. Each warpgroup starts at another warp, so that
  /// a narrow task does not use the same tensor core twice.
  static __device__ int first_row() {
    const int warp = threadIdx.x / kWarpSize;
    return (warp + warp / kWarps) % kWarps * kWarpRows;
  }

  static __device__ void publish_copies() {}

  template <DType kDType, int kColumns, int kDim>
  static __device__ __forceinline__ void start_dots(Fragment<kColumns>& dots,
                                                    const SharedTile<kTileRows, kDim>& kept,
                                                    const SharedTile<kColumns, kDim>& streamed) {
    dots = multiply_qk<kDType>(kept, first_row(), streamed);
  }

  template <DType kDType, int kColumns, int kWidth>
  static __device__ __forceinline__ void start_sums(Fragment<kWidth>& sums,
                                                    const PackedFragment<kColumns>& factors,
                                                    const SharedTile<kColumns, kWidth>& streamed) {
    add_pv<kDType>(sums, factors, streamed);
  }

  template <int kLater, int kColumns>
  static __device__ void wait(const Fragment<kColumns>& /*result*/) {}
};

}  // namespace cascadekv::cuda::ampere
