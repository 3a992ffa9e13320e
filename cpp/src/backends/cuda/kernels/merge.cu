// The n-way merge. A thread owns one vector of one head's channels. Where that leaves the device short of
// threads, threadIdx.y spreads the sets of a row over several, whose sums meet in a fixed order.
#include "backends/cuda/alignment.h"
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/device/running_merge.cuh"

namespace cascadekv::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxWays = 32;
constexpr int kResidentBlocks = 4;

/// Merges every blockDim.y-th set, kBatch at a time so that their loads are in flight together.
template <DType kDType, int kWidth, int kBatch>
__device__ RunningMerge<kWidth> merge_own_sets(const MergeArguments& arguments, int index, SetRange range,
                                               int head, int channel) {
  const int ways = blockDim.y;
  const int64_t first = range.begin + threadIdx.y;
  const auto* values = static_cast<const Element<kDType>*>(arguments.values.data) +
                       arguments.values.offset(index, first, head) + channel;
  const float* lses =
      static_cast<const float*>(arguments.lse.data) + arguments.lse.offset(index, first, head);
  const int64_t value_step = ways * arguments.values.set_stride;
  const int64_t lse_step = ways * arguments.lse.set_stride;

  RunningMerge<kWidth> merged;
  for (int left = static_cast<int>(range.end - first); left > 0; left -= kBatch * ways) {
    Stored<kDType, kWidth> loaded[kBatch];
    float lse[kBatch];
#pragma unroll
    for (int set = 0; set < kBatch; ++set, values += value_step, lses += lse_step) {
      lse[set] = -kInfinity;
      if (set * ways >= left) continue;
      lse[set] = *lses;
      loaded[set] = Stored<kDType, kWidth>::load(values);
    }
#pragma unroll
    for (float& one : lse) one = incoming_lse(one, arguments.lse_to_log2);
    merged.add(loaded, lse);
  }
  return merged;
}

/// Leaves the merge of all the ways with threadIdx.y == 0.
template <int kWidth>
__device__ void combine_ways(RunningMerge<kWidth>& merged) {
  __shared__ float maxima[kThreads];
  __shared__ float totals[kThreads];
  __shared__ Vector<float, kWidth> sums[kThreads];
  const int own = threadIdx.y * blockDim.x + threadIdx.x;
  const int end = blockDim.y * blockDim.x;
  maxima[own] = merged.max_lse;
  __syncthreads();
  float max_lse = -kInfinity;
  for (int other = threadIdx.x; other < end; other += blockDim.x) max_lse = fmaxf(max_lse, maxima[other]);
  merged.raise_max(max_lse);
  totals[own] = merged.total;
#pragma unroll
  for (int lane = 0; lane < kWidth; ++lane) sums[own].items[lane] = merged.sums[lane];
  __syncthreads();
  if (threadIdx.y != 0) return;
#pragma unroll 4
  for (int other = own + blockDim.x; other < end; other += blockDim.x) {
    const Vector<float, kWidth> theirs = sums[other];
    merged.total += totals[other];
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) merged.sums[lane] += theirs.items[lane];
  }
}

template <DType kDType, int kWidth, int kBatch>
__global__ __launch_bounds__(kThreads, kResidentBlocks) void merge_kernel(
    const __grid_constant__ MergeArguments arguments, unsigned blocks_per_row) {
  let_next_kernel_start();
  const int index = blockIdx.x / blocks_per_row;
  const unsigned vector = blockIdx.x % blocks_per_row * blockDim.x + threadIdx.x;
  const unsigned vectors_per_head = arguments.dim / kWidth;
  const int head = vector / vectors_per_head;
  const int channel = vector % vectors_per_head * kWidth;

  wait_for_earlier_kernels();
  if (!arguments.is_live(index)) return;
  const SetRange range = arguments.range(index);

  RunningMerge<kWidth> merged;
  if (head < arguments.heads)
    merged = merge_own_sets<kDType, kWidth, kBatch>(arguments, index, range, head, channel);
  if (blockDim.y > 1) combine_ways(merged);
  if (head >= arguments.heads || threadIdx.y != 0) return;
  const Target target = final_target(arguments.result, range.row, head, shift_for(merged.max_lse),
                                     range.is_valid ? merged.total : kNaN, channel == 0);
  store_floats(target.data, target.dtype, target.offset + channel, merged.sums, target.factor);
}

template <DType kDType, int kWidth, int kBatch>
void launch_merge(const MergeArguments& arguments, const Queue& queue) {
  const int64_t vectors = int64_t{arguments.heads} * (arguments.dim / kWidth);  // In a row.
  // More ways only while all blocks stay resident, since a short second wave would leave memory idle.
  const int64_t resident = int64_t{queue.card.multiprocessors} * kResidentBlocks * kThreads;
  int ways = 1;
  while (ways < kMaxWays && ways * kBatch < arguments.typical_sets() &&
         2 * ways * vectors * arguments.rows <= resident) {
    ways *= 2;
  }
  const int64_t across = std::min<int64_t>(kThreads / ways, round_up<int64_t>(vectors, kWarpSize));
  const int64_t blocks_per_row = ceil_div(vectors, across);
  launch<merge_kernel<kDType, kWidth, kBatch>>(queue,
                                               {grid_of(blocks_per_row * arguments.rows), dim3(across, ways)},
                                               arguments, static_cast<unsigned>(blocks_per_row));
}

}  // namespace

void merge(const MergeArguments& arguments, const Queue& queue) {
  with_dtype(arguments.values.dtype, [&](auto dtype) {
    constexpr int kWidth = 16 / size_of(dtype());
    if (arguments.dim % kWidth != 0 || !is_aligned(arguments.values, kWidth) ||
        !is_aligned(arguments.result.out, kWidth)) {
      launch_merge<dtype(), 1, 4>(arguments, queue);
    } else if (arguments.typical_sets() <= 2 && arguments.dim % (2 * kWidth) == 0 &&
               is_aligned(arguments.result.out, 2 * kWidth)) {
      // With so few sets, a thread needs more channels to be worth its index arithmetic.
      launch_merge<dtype(), 2 * kWidth, 2>(arguments, queue);
    } else {
      launch_merge<dtype(), kWidth, 6>(arguments, queue);
    }
  });
}

}  // namespace cascadekv::cuda
