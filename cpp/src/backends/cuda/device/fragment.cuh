// Tensor-core accumulators and operands in registers. mma.sync and wgmma lay them out alike.
#pragma once

#include "backends/cuda/device/elements.cuh"
#include "backends/cuda/padding.h"

namespace cascadekv::cuda {

/// A thread's part of a [16, kColumns] float32 matrix: its row 0 is row lane / 4 and its row 1 is row lane /
/// 4 + 8. In each it has two adjacent columns out of every eight.
template <int kColumns>
struct Fragment {
  static constexpr int kPerRow = kColumns / 4;

  float values[kColumns / 2];

  __device__ float& at(int row, int index) { return values[index / 2 * 4 + row * 2 + index % 2]; }
  /// The column of `index`, counted from the thread's first.
  static constexpr __device__ int column(int index) { return index / 2 * 8 + index % 2; }
  static __device__ int first_column() { return threadIdx.x % 4 * 2; }
  /// A bit for each index of a row whose column is before `end`.
  static __device__ uint32_t indices_before(int end) {
    const unsigned own_end = min(max(end, 0), kColumns) + 7 - first_column();
    const int count = own_end / 8 + (own_end - 1) / 8;  // The pairs' first columns, plus their second.
    return __funnelshift_lc(~0U, 0, count);
  }

  /// Puts `other` at the indices of a row that have no bit in `kept`.
  __device__ __forceinline__ void keep(int row, uint32_t kept, float other) {
#pragma unroll
    for (int index = 0; index < kPerRow; ++index) {
      if ((kept >> index & 1) == 0) at(row, index) = other;
    }
  }

  /// Writes a row's first `columns`, a multiple of 8.
  __device__ __forceinline__ void store(int row, float* to, int columns) {
    asm volatile("" : "+r"(columns));  // Keeps the compiler from hoisting every comparison with it.
    auto* pairs = reinterpret_cast<float2*>(to + first_column());
#pragma unroll
    for (int index = 0; index < kPerRow; index += 2) {
      if (column(index) < columns) __stcg(pairs + column(index) / 2, {at(row, index), at(row, index + 1)});
    }
  }

  /// The same in 16 bits, by the whole warp. Four bytes from each lane would be slow to write, so the four
  /// lanes of a row first transpose their pairs, until each has eight adjacent columns.
  template <DType kDType>
  __device__ __forceinline__ void store_rounded(int row, Element<kDType>* to, int columns) {
    const int lane = threadIdx.x % 4;
#pragma unroll
    for (int first = 0; first < kPerRow; first += 8) {
      uint32_t pairs[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        pairs[pair] = pack_pair<kDType>(at(row, first + 2 * pair), at(row, first + 2 * pair + 1));
      }
      const auto trade = [&](int low, int distance) {
        const bool is_high = (lane & distance) != 0;
        const uint32_t got =
            __shfl_xor_sync(kAllLanes, is_high ? pairs[low] : pairs[low + distance], distance);
        pairs[low] = is_high ? got : pairs[low];
        pairs[low + distance] = is_high ? pairs[low + distance] : got;
      };
      trade(0, 1);
      trade(2, 1);
      trade(0, 2);
      trade(1, 2);
      if (column(first) + 8 * lane < columns) {
        __stcg(reinterpret_cast<uint4*>(to + column(first)) + lane, {pairs[0], pairs[1], pairs[2], pairs[3]});
      }
    }
  }
};

/// The same matrix in 16 bits, as the left operand of a product: four registers for every 16 columns.
template <int kColumns>
struct PackedFragment {
  uint32_t pairs[kColumns / 4];

  /// Fills one of the thread's two rows.
  template <DType kDType>
  __device__ __forceinline__ void pack(const Fragment<kColumns>& source, int row) {
#pragma unroll
    for (int pair = row; pair < kColumns / 4; pair += 2) {
      pairs[pair] = pack_pair<kDType>(source.values[2 * pair], source.values[2 * pair + 1]);
    }
  }

  template <DType kDType>
  static __device__ __forceinline__ PackedFragment of(const Fragment<kColumns>& source) {
    PackedFragment packed;
    packed.template pack<kDType>(source, 0);
    packed.template pack<kDType>(source, 1);
    return packed;
  }
};

}  // namespace cascadekv::cuda
