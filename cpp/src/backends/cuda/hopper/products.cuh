// The products on wgmma, for the kernels in device/ that both families share. They run until they are waited
// for.
#pragma once

#include "backends/cuda/hopper/barriers.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

namespace cascadekv::cuda::hopper {

struct Products {
  static constexpr auto kBackwardShapes = hopper::kBackwardShapes;
  static constexpr int kWideKeys = hopper::kWideKeys;
  /// A product takes a whole warpgroup, even if some of its warps have no rows.
  static constexpr bool kNeedsIdleWarps = true;

  /// The first of this warp's rows, among its warpgroup's 64.
  static __device__ int first_row() { return threadIdx.x / kWarpSize % kWarpgroupWarps * 16; }

  static __device__ void publish_copies() { fence_async_proxy(); }

  template <DType kDType, int kColumns, int kDim>
  static __device__ __forceinline__ void start_dots(Fragment<kColumns>& dots,
                                                    const SharedTile<kConsumerRows, kDim>& kept,
                                                    const SharedTile<kColumns, kDim>& streamed) {
    issue_qk<kDType>(dots, kept, streamed);
  }

  template <DType kDType, int kColumns, int kWidth>
  static __device__ __forceinline__ void start_sums(Fragment<kWidth>& sums, PackedFragment<kColumns>& factors,
                                                    const SharedTile<kColumns, kWidth>& streamed) {
    issue_pv<kDType>(sums, factors, streamed, kColumns);
  }

  template <int kLater, int kColumns>
  static __device__ __forceinline__ void wait(Fragment<kColumns>& result) {
    wgmma_wait<kLater>(result);
  }
};

}  // namespace cascadekv::cuda::hopper
