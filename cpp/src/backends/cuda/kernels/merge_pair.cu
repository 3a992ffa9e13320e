// The merge of two states. One (row, head) stays within a warp, so the result may replace the first state.
#include <bit>

#include "backends/cuda/alignment.h"
#include "backends/cuda/device/epilogue.cuh"
#include "backends/cuda/device/launch.cuh"

namespace cascadekv::cuda {
namespace {

constexpr int kThreads = 256;

/// threadIdx.x runs over channels and threadIdx.y over (row, head).
template <int kWidth>
__global__ __launch_bounds__(kThreads) void merge_pair_kernel(
    const __grid_constant__ MergePairArguments arguments) {
  let_next_kernel_start();
  const int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const auto row = static_cast<int>(index / arguments.heads);
  const auto head = static_cast<int>(index - int64_t{row} * arguments.heads);
  wait_for_earlier_kernels();
  const bool is_merged =
      row < arguments.rows && (arguments.row_mask == nullptr || arguments.row_mask[row] != 0);
  const auto lse_of = [&](const StateView& state) {
    return incoming_lse(static_cast<const float*>(state.lse.data)[state.lse.offset(row, head)],
                        arguments.lse_to_log2);
  };
  const float lse_a = is_merged ? lse_of(arguments.a) : 0;
  const float lse_b = is_merged ? lse_of(arguments.b) : 0;
  __syncwarp();  // Every lane has the old LSE before one writes the new.
  if (!is_merged) return;

  const float shift = shift_for(fmaxf(lse_a, lse_b));
  const float weight_a = exp2f(lse_a - shift);
  const float weight_b = exp2f(lse_b - shift);
  const Target target =
      final_target(arguments.result, row, head, shift, weight_a + weight_b, threadIdx.x == 0);
  for (int channel = threadIdx.x * kWidth; channel < arguments.dim; channel += blockDim.x * kWidth) {
    const auto load = [&](float(&values)[kWidth], const RowsView& view, float lse) {
      if (lse != -kInfinity) load_floats(values, view.data, view.dtype, view.offset(row, head) + channel);
    };
    float a[kWidth] = {};
    float b[kWidth] = {};
    load(a, arguments.a.out, lse_a);
    load(b, arguments.b.out, lse_b);
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) a[lane] = fmaf(weight_a, a[lane], weight_b * b[lane]);
    store_floats(target.data, target.dtype, target.offset + channel, a, target.factor);
  }
}

template <int kWidth>
void launch_pair(const MergePairArguments& arguments, const Queue& queue) {
  const unsigned lanes = std::min<unsigned>(kWarpSize, std::bit_ceil<unsigned>(arguments.dim / kWidth));
  const dim3 block(lanes, kThreads / lanes);
  const dim3 grid = grid_of(ceil_div<int64_t>(int64_t{arguments.rows} * arguments.heads, block.y));
  launch<merge_pair_kernel<kWidth>>(queue, {grid, block}, arguments);
}

}  // namespace

void merge_pair(const MergePairArguments& arguments, const Queue& queue) {
  constexpr int kWidth = 8;
  if (arguments.dim % kWidth == 0 && is_aligned(arguments.a.out, kWidth) &&
      is_aligned(arguments.b.out, kWidth) && is_aligned(arguments.result.out, kWidth)) {
    launch_pair<kWidth>(arguments, queue);
  } else {
    launch_pair<1>(arguments, queue);
  }
}

}  // namespace cascadekv::cuda
