// The small kernels that come before and after the products of a backward pass.
#include <algorithm>
#include <array>

#include "backends/cuda/alignment.h"
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/kernels/general.cuh"
#include "backends/cuda/launchers.h"
#include "contract/softmax.h"

namespace cascadekv::cuda {
namespace {

using general::element;

constexpr int kThreads = 256;
constexpr int kRecordLanes = 8;
constexpr int kSlotParts = 8;

__device__ int lane() { return threadIdx.x % kWarpSize; }

template <int kLanes>
__device__ float sum_across(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

/// Floats that are not negative have the order of their bits. NaN is left out.
__device__ void raise(float& bound, float value) {
  if (value > __ldcg(&bound)) atomicMax(reinterpret_cast<int*>(&bound), __float_as_int(value));
}

/// kRecordLanes threads for each token and head, which load kWidth channels at a time. Unless kDType is
/// float32, all the arrays have it, and with no branch between them their loads are in flight together.
template <DType kDType, int kWidth>
__global__ __launch_bounds__(kThreads) void record_kernel(const __grid_constant__ BackwardRun run) {
  wait_for_earlier_kernels();
  const BackwardArguments& arguments = run.arguments;
  const int64_t number = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kRecordLanes;
  const int64_t index = number / arguments.heads.q_heads;
  const auto head = static_cast<int32_t>(number % arguments.heads.q_heads);
  const int32_t row = run.tokens[min(index, int64_t{run.token_count - 1})].row;
  const bool measures_v = run.bounds != nullptr && head < arguments.heads.kv_heads;
  float delta = 0;
  float gradient_squares = 0;
  float v_squares = 0;
#pragma unroll 2
  for (int channel = lane() % kRecordLanes * kWidth; channel < arguments.heads.v_dim;
       channel += kRecordLanes * kWidth) {
    const auto load = [&](float(&values)[kWidth], const RowsView& rows) {
      const int64_t offset = row * rows.row_stride + head * rows.head_stride + channel;
      load_floats(values, rows.data, kDType == DType::float32 ? rows.dtype : kDType, offset);
    };
    float gradient[kWidth];
    float out[kWidth];
    float v[kWidth] = {};
    load(gradient, arguments.grad_state.out);
    load(out, arguments.state.out);
    if (measures_v) load(v, arguments.v);
#pragma unroll
    for (int place = 0; place < kWidth; ++place) {
      delta += gradient[place] * out[place];
      gradient_squares += gradient[place] * gradient[place];
      v_squares += v[place] * v[place];
    }
  }
  delta = sum_across<kRecordLanes>(delta);
  gradient_squares = sum_across<kRecordLanes>(gradient_squares);
  v_squares = sum_across<kRecordLanes>(v_squares);
  if (lane() % kRecordLanes != 0 || index >= run.token_count) return;
  if (arguments.grad_state.lse.data != nullptr) delta -= element(arguments.grad_state.lse, row, head);
  run.records[int64_t{head} * run.token_count + index] = {element(arguments.state.lse, row, head), delta};
  if (run.bounds == nullptr) return;
  raise(run.bounds->grad_out_norm, sqrtf(gradient_squares));
  raise(run.bounds->v_norm, sqrtf(v_squares));
  raise(run.bounds->delta, fabsf(delta));
}

/// A warp for each head. A sink is a key whose value is 0, so its dS is -P delta.
__global__ __launch_bounds__(kWarpSize) void sink_kernel(const __grid_constant__ BackwardRun run) {
  wait_for_earlier_kernels();
  const BackwardArguments& arguments = run.arguments;
  const int head = blockIdx.x;
  const float sink = incoming_lse(element(arguments.sinks, 0, head), 1);
  double sum = 0;
  for (int32_t index = lane(); index < run.token_count; index += kWarpSize) {
    const QueryRecord record = run.records[int64_t{head} * run.token_count + index];
    sum -= expf(sink - record.lse) * record.delta;
  }
  const float gradient[1] = {sum_across<kWarpSize>(static_cast<float>(sum))};
  if (lane() == 0) store_floats(arguments.grad_sinks.data, arguments.grad_sinks.dtype, head, gradient, 1);
}

/// kSlotParts blocks for each KeySum, KV head and one of dK and dV. A thread takes two channels at a time.
__global__ __launch_bounds__(kThreads) void slot_kernel(const __grid_constant__ BackwardRun run,
                                                        const BackwardShape shape) {
  wait_for_earlier_kernels();
  const Heads& heads = run.arguments.heads;
  const KeySum sum = run.key_sums[blockIdx.x / heads.kv_heads];
  const int kv_head = blockIdx.x % heads.kv_heads;
  const RowsView& target = blockIdx.y == 0 ? run.arguments.grad_k : run.arguments.grad_v;
  const int dim = blockIdx.y == 0 ? heads.qk_dim : heads.v_dim;
  const int tile_floats = shape.rows * shape.dim;
  for (int offset = 2 * (blockIdx.z * kThreads + threadIdx.x); offset < tile_floats;
       offset += 2 * kSlotParts * kThreads) {
    const int32_t key = sum.first_key + offset / shape.dim;
    const int channel = offset % shape.dim;
    if (key >= run.token_count || channel >= dim) continue;
    float total[2] = {};
    for (int64_t slot = sum.first_slot; slot < sum.first_slot + sum.slots; ++slot) {
      const int64_t tile = (slot * heads.kv_heads + kv_head) * 2 + blockIdx.y;
      const float2 pair = *reinterpret_cast<const float2*>(run.slots + tile * tile_floats + offset);
      total[0] += pair.x;
      total[1] += pair.y;
    }
    store_floats(target.data, target.dtype, target.offset(run.tokens[key].row, kv_head) + channel, total, 1);
  }
}

/// A block for each block of grad_q_sums. A thread takes what four lanes had: an octet of two rows.
__global__ __launch_bounds__(kThreads) void grad_q_kernel(const __grid_constant__ BackwardRun run,
                                                          const BackwardShape shape) {
  static_assert(kThreads * 16 == kGradQBlock * kGradQBlock);
  wait_for_earlier_kernels();
  const RowsView& target = run.arguments.grad_q;
  const auto [head_and_step, channel_block] = divide(blockIdx.x, shape.dim / kGradQBlock);
  const auto [head, step] = divide(head_and_step, ceil_div(run.token_count, kGradQBlock));
  const int warp = threadIdx.x / 64;
  const int quad = threadIdx.x / 8 % 8;
  const int octet = threadIdx.x % 8;
  const int channel = channel_block * kGradQBlock + 8 * octet;
  if (channel >= run.arguments.heads.qk_dim) return;
  float sums[16];
  load_floats(sums, run.grad_q_sums, DType::float32,
              (int64_t{blockIdx.x} * kThreads + (warp * 8 + octet) * 8 + quad) * 16);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int32_t query = step * kGradQBlock + 16 * warp + 8 * row + quad;
    if (query >= run.token_count) return;
    float values[8];
#pragma unroll
    for (int index = 0; index < 8; ++index) values[index] = sums[index / 2 * 4 + row * 2 + index % 2];
    store_floats(target.data, target.dtype, target.offset(run.tokens[query].row, head) + channel, values,
                 run.grad_qk_factor());
  }
}

}  // namespace

void prepare_backward(const BackwardRun& run, const Queue& queue) {
  const BackwardArguments& arguments = run.arguments;
  const int q_heads = arguments.heads.q_heads;
  if (const int64_t threads = int64_t{run.token_count} * q_heads * kRecordLanes; threads > 0) {
    const Geometry geometry{grid_of(ceil_div<int64_t>(threads, kThreads)), kThreads};
    const auto has_vectors_of = [&](DType dtype) {
      return arguments.heads.v_dim % 8 == 0 &&
             std::ranges::all_of(
                 std::array{arguments.grad_state.out, arguments.state.out, arguments.v},
                 [&](const RowsView& rows) { return rows.dtype == dtype && is_aligned(rows, 8); });
    };
    if (has_vectors_of(DType::float16)) {
      launch<record_kernel<DType::float16, 8>>(queue, geometry, run);
    } else if (has_vectors_of(DType::bfloat16)) {
      launch<record_kernel<DType::bfloat16, 8>>(queue, geometry, run);
    } else {
      launch<record_kernel<DType::float32, 1>>(queue, geometry, run);
    }
  }
  if (arguments.grad_sinks.data != nullptr) launch<sink_kernel>(queue, {grid_of(q_heads), kWarpSize}, run);
}

void finish_backward(const BackwardRun& run, const BackwardShape& shape, const Queue& queue) {
  const Heads& heads = run.arguments.heads;
  if (run.key_sum_count > 0) {
    const dim3 grid(grid_of(int64_t{run.key_sum_count} * heads.kv_heads).x, 2, kSlotParts);
    launch<slot_kernel>(queue, {grid, kThreads}, run, shape);
  }
  if (run.grad_q_sums != nullptr) {
    const int64_t blocks =
        int64_t{heads.q_heads} * ceil_div(run.token_count, kGradQBlock) * (shape.dim / kGradQBlock);
    launch<grad_q_kernel>(queue, {grid_of(blocks), kThreads}, run, shape);
  }
}

}  // namespace cascadekv::cuda
