// The split-KV merge that finishes a run. Its blocks are small enough to share an SM with an attention block.
// So under PDL they are resident before that ends, and the next attention block starts while they work.
#include "backends/cuda/alignment.h"
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/device/running_merge.cuh"

namespace cascadekv::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRegisters = 56;
constexpr int kResidentBlocks = 9;
constexpr int kBatch = 6;
constexpr int kMaxWays = 16;

/// Merges every `ways`-th of `count` slots, kBatch at a time so that their loads are in flight together.
template <int kWidth>
__device__ __forceinline__ RunningMerge<kWidth> merge_slots(const MergeArguments& arguments, int first,
                                                            int count, int ways, int head, int vector) {
  using Values = Stored<DType::float32, kWidth>;
  const int vectors = arguments.heads * arguments.dim / kWidth;
  const Values* next_values =
      static_cast<const Values*>(arguments.values.data) + int64_t{first} * vectors + vector;
  const float* next_lse =
      static_cast<const float*>(arguments.lse.data) + int64_t{first} * arguments.heads + head;
  RunningMerge<kWidth> merged;
  // Keeps the compiler from computing the addresses after the PDL wait, or holding one for each set.
  const auto pin_cursor = [&] { asm volatile("" : "+l"(next_lse), "+l"(next_values), "+r"(count)); };
  pin_cursor();
  wait_for_earlier_kernels();
#pragma unroll 1
  while (count > 0) {
    Values values[kBatch];
    float lse[kBatch];
#pragma unroll
    for (int set = 0; set < kBatch; ++set) {
      lse[set] = -kInfinity;
      if (count > 0) {
        lse[set] = *next_lse;
        values[set] = *next_values;
      }
      count -= ways;
      next_lse += ways * arguments.heads;
      next_values += ways * vectors;
      pin_cursor();
    }
    merged.add(values, lse);
  }
  return merged;
}

/// Leaves the merge of a warp's ways in all of its lanes.
template <int kWidth>
__device__ __forceinline__ void combine_ways(RunningMerge<kWidth>& merged, int across) {
  float max_lse = merged.max_lse;
  for (int distance = across; distance < kWarpSize; distance *= 2) {
    max_lse = fmaxf(max_lse, __shfl_xor_sync(kAllLanes, max_lse, distance));
  }
  merged.raise_max(max_lse);
  for (int distance = across; distance < kWarpSize; distance *= 2) {
    merged.total += __shfl_xor_sync(kAllLanes, merged.total, distance);
#pragma unroll
    for (float& sum : merged.sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
}

/// A warp is `ways` groups of lanes, which share the sets of a row. blockIdx.y strides over the rows.
template <int kWidth>
__global__ __maxnreg__(kRegisters) void merge_kernel(const __grid_constant__ MergeArguments arguments,
                                                     int ways) {
  let_next_kernel_start();
  const unsigned across = kWarpSize / ways;
  const unsigned way = threadIdx.x % kWarpSize / across;
  const unsigned vector = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize * across + threadIdx.x % across;
  const unsigned vectors_per_head = arguments.dim / kWidth;
  const int head = vector / vectors_per_head;
  const int channel = vector % vectors_per_head * kWidth;
  const int rows = arguments.live_rows.data == nullptr ? arguments.rows : arguments.live_rows[0];

  for (int index = blockIdx.y; index < rows; index += gridDim.y) {
    const MergeRow row = arguments.listed[index];
    const int slots = head < arguments.heads ? row.slots : 0;
    auto merged = merge_slots<kWidth>(arguments, row.first_slot + way, slots - way, ways, head, vector);
    if (ways > 1) combine_ways(merged, across);
    if (head >= arguments.heads || way != 0) continue;
    const Target target =
        final_target(arguments.result, row.row, head, shift_for(merged.max_lse), merged.total, channel == 0);
    store_floats(target.data, target.dtype, target.offset + channel, merged.sums, target.factor);
  }
  wait_for_earlier_kernels();  // Even with no row: under PDL, the next kernel waits only for this one.
}

template <int kWidth>
void launch_merge(const MergeArguments& arguments, const Queue& queue) {
  const int64_t vectors = int64_t{arguments.heads} * (arguments.dim / kWidth);  // In a row.
  const int64_t multiprocessors = queue.card.multiprocessors;
  const bool is_small = vectors * kWidth * arguments.rows <= floats_in_small_merge(queue.card);
  const int64_t blocks = multiprocessors * (is_small ? 1 : kResidentBlocks);
  int ways = 1;
  while (!arguments.is_invariant && ways < kMaxWays && ways * kBatch < arguments.typical_sets() &&
         2 * ways * vectors * arguments.rows <= blocks * kThreads) {
    ways *= 2;
  }
  const int64_t across = ceil_div<int64_t>(vectors * ways, kThreads);
  const dim3 grid(across, std::clamp<int64_t>(blocks / across, 1, arguments.rows));
  launch<merge_kernel<kWidth>, kBesideAttention>(queue, {grid, kThreads}, arguments, ways);
}

}  // namespace

void merge_partials(const MergeArguments& arguments, const Queue& queue) {
  if (arguments.dim % 4 == 0 && is_aligned(arguments.result.out, 4)) {
    launch_merge<4>(arguments, queue);
  } else {
    launch_merge<1>(arguments, queue);
  }
}

}  // namespace cascadekv::cuda
