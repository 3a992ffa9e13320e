// Asynchronous warpgroup matrix products over SharedTiles.
#pragma once

#include "backends/cuda/device/online_softmax.cuh"
#include "backends/cuda/device/shared_tile.cuh"

namespace cascadekv::cuda::hopper {

/// Tells the tensor cores where a swizzled operand starts. Groups of eight rows are 1024 bytes apart.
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

/// Keeps the compiler from moving uses of registers that a product is about to use, or has just finished
/// with.
template <int kColumns>
__device__ __forceinline__ void pin(Fragment<kColumns>& fragment) {
#pragma unroll
  for (float& value : fragment.values) asm volatile("" : "+f"(value)::"memory");
}

template <int kColumns>
__device__ __forceinline__ void pin(PackedFragment<kColumns>& fragment) {
#pragma unroll
  for (uint32_t& pair : fragment.pairs) asm volatile("" : "+r"(pair)::"memory");
}

__device__ __forceinline__ void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_product() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until no more than the last kPending products are running. `result` is that of the one that ends.
template <int kPending, int kColumns>
__device__ __forceinline__ void finish_product(Fragment<kColumns>& result) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(result);
}

/// Starts scores = queries x the transpose of the first kKeys keys.
template <DType kDType, int kKeys, int kTileKeys, int kDim>
__device__ __forceinline__ void start_scores(Fragment<kKeys>& scores,
                                             const SharedTile<kGroupRows, kDim>& queries,
                                             const SharedTile<kTileKeys, kDim>& keys) {
  const Descriptor left(queries);
  const Descriptor right(keys);
  begin_product();
  multiply_shared<kDType, kKeys, false>(scores.values, left.at(0), right.at(0));
#pragma unroll
  for (int channel = 16; channel < kDim; channel += 16) {
    const int panel = channel / keys.kPanelChannels;
    const int within = channel % keys.kPanelChannels * 2;
    multiply_shared<kDType, kKeys, true>(scores.values, left.at(panel * queries.kPanelBytes + within),
                                         right.at(panel * keys.kPanelBytes + within));
  }
  commit_product();
}

/// The part of sums += weights x values that comes from the 16 keys at `key`.
template <DType kDType, int kKeys, int kDim>
__device__ __forceinline__ void add_values(Fragment<kDim>& sums, const PackedFragment<kKeys>& weights,
                                           const SharedTile<kKeys, kDim>& values, int key) {
  constexpr int kColumns = kDim < 128 ? kDim : 128;
  const Descriptor right(values);
#pragma unroll
  for (int channel = 0; channel < kDim; channel += kColumns) {
    const int offset = channel / values.kPanelChannels * values.kPanelBytes + key * values.kRowBytes;
    multiply_registers<kDType, kColumns>(sums.values + channel / 2, weights.pairs + key / 4,
                                         right.at(offset));
  }
}

/// Starts sums += weights x values over the first `live_keys`, rounded up to 16. Fewer than all of them make
/// several products, since no branch may stand inside one.
template <DType kDType, int kKeys, int kDim>
__device__ __forceinline__ void start_sums(Fragment<kDim>& sums, PackedFragment<kKeys>& weights,
                                           const SharedTile<kKeys, kDim>& values, int live_keys) {
  pin(sums);
  pin(weights);
  if (live_keys > kKeys - 16) {
    begin_product();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) add_values<kDType>(sums, weights, values, key);
    commit_product();
    return;
  }
#pragma unroll
  for (int key = 0; key < kKeys - 16; key += 16) {
    if (key > 0 && key >= live_keys) break;
    begin_product();
    add_values<kDType>(sums, weights, values, key);
    commit_product();
  }
}

}  // namespace cascadekv::cuda::hopper
