// The two products of attention as wgmma: asynchronous matrix products of a warpgroup, over SharedTiles.
#pragma once

#include "backends/cuda/device/fragment.cuh"
#include "backends/cuda/device/shared_tile.cuh"
#include "backends/cuda/hopper/traits.h"

namespace cascadekv::cuda::hopper {

/// A wgmma matrix descriptor, which says where a swizzled operand starts. Groups of eight rows are 1024 bytes
/// apart.
class Descriptor {
 public:
  template <int kRows, int kDim>
  __device__ explicit Descriptor(const SharedTile<kRows, kDim>& tile)
      : low_(shared_address(&tile) % (1 << 18) / 16 | SharedTile<kRows, kDim>::kPanelBytes / 16 << 16) {}

  [[nodiscard]] __device__ std::uint64_t at(int bytes) const {
    constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
    constexpr std::uint64_t kRowGroupStride = std::uint64_t{1024 / 16} << 32;
    return kSwizzle128 | kRowGroupStride | (low_ + bytes / 16);
  }

 private:
  uint32_t low_;
};

// An instruction names each of its accumulators, so the operand lists have to be spelled out.
#define CASCADEKV_SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define CASCADEKV_SUMS_16(at) \
  CASCADEKV_SUMS_4(at), CASCADEKV_SUMS_4(at + 4), CASCADEKV_SUMS_4(at + 8), CASCADEKV_SUMS_4(at + 12)
#define CASCADEKV_SUMS_32(at) CASCADEKV_SUMS_16(at), CASCADEKV_SUMS_16(at + 16)
#define CASCADEKV_SUMS_64(at) CASCADEKV_SUMS_32(at), CASCADEKV_SUMS_32(at + 32)
#define CASCADEKV_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define CASCADEKV_NAMES_32 \
  CASCADEKV_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define CASCADEKV_NAMES_64                                                                            \
  CASCADEKV_NAMES_32                                                                                  \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, " \
  "%51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define CASCADEKV_WGMMA_AS(type, columns, count, operands, ...)                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
               " {" CASCADEKV_NAMES_##count "}, " operands ";"                       \
               : CASCADEKV_SUMS_##count(0)                                           \
               : __VA_ARGS__)
#define CASCADEKV_WGMMA(...)                 \
  if constexpr (kDType == DType::float16) {  \
    CASCADEKV_WGMMA_AS("f16", __VA_ARGS__);  \
  } else {                                   \
    CASCADEKV_WGMMA_AS("bf16", __VA_ARGS__); \
  }

/// sums [64, kColumns] = left [64, 16] x the transpose of right [kColumns, 16], plus the old sums if kAdds.
template <DType kDType, int kColumns, bool kAdds>
__device__ __forceinline__ void multiply_shared(float* sums, std::uint64_t left, std::uint64_t right) {
  if constexpr (kColumns == 32) {
    CASCADEKV_WGMMA(32, 16, "%16, %17, %18, 1, 1, 0, 0", "l"(left), "l"(right), "n"(int{kAdds}))
  } else if constexpr (kColumns == 64) {
    CASCADEKV_WGMMA(64, 32, "%32, %33, %34, 1, 1, 0, 0", "l"(left), "l"(right), "n"(int{kAdds}))
  } else {
    CASCADEKV_WGMMA(128, 64, "%64, %65, %66, 1, 1, 0, 0", "l"(left), "l"(right), "n"(int{kAdds}))
  }
}

/// sums [64, 64] = the transpose of left [16, 64] x right [16, 64], plus the old sums if kAdds.
template <DType kDType, bool kAdds>
__device__ __forceinline__ void multiply_transposed(float* sums, std::uint64_t left, std::uint64_t right) {
  CASCADEKV_WGMMA(64, 32, "%32, %33, %34, 1, 1, 1, 1", "l"(left), "l"(right), "n"(int{kAdds}))
}

/// sums [64, kColumns] += left [64, 16] x right [16, kColumns], with `left` in registers.
template <DType kDType, int kColumns>
__device__ __forceinline__ void multiply_registers(float* sums, const uint32_t* left, std::uint64_t right) {
  if constexpr (kColumns == 64) {
    CASCADEKV_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(left[0]), "r"(left[1]), "r"(left[2]),
                    "r"(left[3]), "l"(right))
  } else {
    CASCADEKV_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", "r"(left[0]), "r"(left[1]),
                    "r"(left[2]), "r"(left[3]), "l"(right))
  }
}

#undef CASCADEKV_WGMMA
#undef CASCADEKV_WGMMA_AS
#undef CASCADEKV_NAMES_64
#undef CASCADEKV_NAMES_32
#undef CASCADEKV_NAMES_16
#undef CASCADEKV_SUMS_64
#undef CASCADEKV_SUMS_32
#undef CASCADEKV_SUMS_16
#undef CASCADEKV_SUMS_4

/// Keeps the compiler from moving any use of these registers across this point, into a running wgmma.
template <int kColumns>
__device__ __forceinline__ void fence_registers(Fragment<kColumns>& fragment) {
#pragma unroll
  for (float& value : fragment.values) asm volatile("" : "+f"(value)::"memory");
}

template <int kColumns>
__device__ __forceinline__ void fence_registers(PackedFragment<kColumns>& fragment) {
#pragma unroll
  for (uint32_t& pair : fragment.pairs) asm volatile("" : "+r"(pair)::"memory");
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all but the last kPending committed groups. `result` is that of the group that ends.
template <int kPending, int kColumns>
__device__ __forceinline__ void wgmma_wait(Fragment<kColumns>& result) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  fence_registers(result);
}

/// Starts S = Q K^T, or S += Q K^T.
template <DType kDType, bool kAdds = false, int kKeys, int kQkDim>
__device__ __forceinline__ void issue_qk(Fragment<kKeys>& s, const SharedTile<kConsumerRows, kQkDim>& q,
                                         const SharedTile<kKeys, kQkDim>& k) {
  const Descriptor left(q);
  const Descriptor right(k);
  wgmma_fence();
  multiply_shared<kDType, kKeys, kAdds>(s.values, left.at(0), right.at(0));
#pragma unroll
  for (int channel = 16; channel < kQkDim; channel += 16) {
    const int panel = channel / k.kPanelChannels;
    const int within = channel % k.kPanelChannels * 2;
    multiply_shared<kDType, kKeys, true>(s.values, left.at(panel * q.kPanelBytes + within),
                                         right.at(panel * k.kPanelBytes + within));
  }
  wgmma_commit();
}

/// The part of O += P V that comes from the subtile at `key`.
template <DType kDType, int kKeys, int kVDim>
__device__ __forceinline__ void issue_pv_subtile(Fragment<kVDim>& o, const PackedFragment<kKeys>& p,
                                                 const SharedTile<kKeys, kVDim>& v, int key) {
  constexpr int kColumns = kVDim < 128 ? kVDim : 128;
  const Descriptor right(v);
#pragma unroll
  for (int channel = 0; channel < kVDim; channel += kColumns) {
    const int offset = channel / v.kPanelChannels * v.kPanelBytes + key * v.kRowBytes;
    multiply_registers<kDType, kColumns>(o.values + channel / 2, p.pairs + key / 4, right.at(offset));
  }
}

/// Starts O += P V, over the subtiles that hold the first `live_keys`. Less than a whole tile is committed
/// subtile by subtile, since a branch inside a group would make the compiler serialize every wgmma.
template <DType kDType, int kKeys, int kVDim>
__device__ __forceinline__ void issue_pv(Fragment<kVDim>& o, PackedFragment<kKeys>& p,
                                         const SharedTile<kKeys, kVDim>& v, int live_keys) {
  fence_registers(o);
  fence_registers(p);
  if (live_keys > kKeys - kSubtileKeys) {
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < kKeys; key += kSubtileKeys) issue_pv_subtile<kDType>(o, p, v, key);
    wgmma_commit();
    return;
  }
#pragma unroll
  for (int key = 0; key < kKeys - kSubtileKeys; key += kSubtileKeys) {
    if (key > 0 && key >= live_keys) break;
    wgmma_fence();
    issue_pv_subtile<kDType>(o, p, v, key);
    wgmma_commit();
  }
}

}  // namespace cascadekv::cuda::hopper
