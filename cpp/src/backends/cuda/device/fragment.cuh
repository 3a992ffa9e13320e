// Tensor-core accumulators and operands in registers. mma.sync and wgmma lay them out alike.
#pragma once

#include "backends/cuda/device/elements.cuh"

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
};

/// The same matrix in 16 bits, as the left operand of a product: four registers for every 16 columns.
template <int kColumns>
struct PackedFragment {
  uint32_t pairs[kColumns / 4];

  /// Fills one of the thread's two rows, for as many columns as `source` has.
  template <DType kDType, int kFilled>
  __device__ __forceinline__ void pack(const Fragment<kFilled>& source, int row) {
#pragma unroll
    for (int pair = row; pair < kFilled / 4; pair += 2) {
      pairs[pair] = pack_pair<kDType>(source.values[2 * pair], source.values[2 * pair + 1]);
    }
  }
};

}  // namespace cascadekv::cuda
