// Tiles of 16-bit elements in shared memory, and the cp.async gathers that fill them.
#pragma once

#include "backends/cuda/device/rows.cuh"

namespace cascadekv::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Starts a copy of 16 bytes, or of zeros unless `is_read`.
__device__ __forceinline__ void copy_async(uint32_t to, unsigned long long from, bool is_read) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_read ? 16 : 0)
               : "memory");
}

/// Starts a copy of one float.
__device__ __forceinline__ void copy_async(float& to, const float& from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&to)), "l"(&from) : "memory");
}

/// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but the last kPending groups.
template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Waits for this thread's copies.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// [kDim / 64 panels][kRows][64 channels]. Within a row, 16-byte chunk c is stored at c ^ (row % 8):
/// the 128-byte swizzle that ldmatrix, wgmma and TMA all use without bank conflicts.
template <int kRows, int kDim>
struct alignas(1024) SharedTile {
  static constexpr int kPanelChannels = 64;
  static constexpr int kPanels = kDim / kPanelChannels;
  static constexpr int kRowBytes = 128;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  std::byte bytes[kBytes];

  /// `chunk` counts eight channels at a time.
  static __device__ int offset(int row, int chunk) {
    return chunk / 8 * kPanelBytes + row * kRowBytes + (chunk % 8 ^ row % 8) * 16;
  }
  [[nodiscard]] __device__ uint32_t address(int row, int chunk) const {
    return shared_address(bytes) + offset(row, chunk);
  }

  /// The `index`-th kWidth channels. Panels follow one another, so those are a tile too.
  template <int kWidth>
  [[nodiscard]] __device__ const SharedTile<kRows, kWidth>& slice(int index) const {
    return reinterpret_cast<const SharedTile<kRows, kWidth>*>(bytes)[index];
  }

  /// The tile whose row 0 is this one's `row`, a multiple of 8. Its last rows do not exist.
  [[nodiscard]] __device__ const SharedTile& from_row(int row) const {
    return *reinterpret_cast<const SharedTile*>(bytes + row * kRowBytes);
  }

  /// As `gather`, for rows that have all the channels and lie `stride` bytes apart, from `source` on.
  template <int kCount>
  __device__ __forceinline__ void copy_rows(int first_row, const void* source, int64_t stride) {
    const int own_row = threadIdx.x % kWarpSize / 8;
    const int chunk = threadIdx.x % 8;
    auto from = reinterpret_cast<unsigned long long>(source) + own_row * stride + 16 * chunk;
#pragma unroll
    for (int row = 0; row < kCount; row += 4, from += 4 * stride) {
      const uint32_t to = address(row % 8 + own_row, chunk) + (first_row + (row & -8)) * kRowBytes;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_async(to + panel * kPanelBytes, from + panel * kRowBytes, true);
      }
    }
  }

  /// A warp copies kCount rows from `first_row`, a multiple of 8. Lane first_lane + i knows the source of the
  /// i-th. A null source, and channels from `dim` on, give zeros: tensor cores turn a stale NaN times 0 into
  /// NaN.
  template <int kCount>
  __device__ __forceinline__ void gather(int first_row, const void* source, int dim, int first_lane = 0) {
    constexpr int kPasses = kCount / 4;
    const int own_row = threadIdx.x % kWarpSize / 8;
    const int chunk = threadIdx.x % 8;
    // All the shuffles come first, since each would queue behind the copies before it.
    unsigned long long from[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      from[pass] = __shfl_sync(kAllLanes, reinterpret_cast<unsigned long long>(source),
                               first_lane + 4 * pass + own_row);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t to = address(4 * pass + own_row, chunk) + first_row * kRowBytes;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_async(to + panel * kPanelBytes, from[pass] + 16 * chunk + panel * kRowBytes,
                   from[pass] != 0 && panel * kPanelChannels + 8 * chunk < dim);
      }
    }
  }
};

__device__ __forceinline__ const void* q_source(const RowsView& q, const Row& row) {
  return row.is_padding() ? nullptr
                          : static_cast<const std::uint16_t*>(q.data) + q.offset(row.query.row, row.head);
}

template <typename Bits = std::uint16_t>
__device__ __forceinline__ const void* kv_source(const PagesView& pages, Place place, int kv_head) {
  if (place.page == Place::kNowhere) return nullptr;
  return static_cast<const Bits*>(pages.data) + pages.offset(place.page, place.slot, kv_head);
}

}  // namespace cascadekv::cuda
