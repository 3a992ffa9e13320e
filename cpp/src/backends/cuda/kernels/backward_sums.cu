// The small kernels that come before and after the products of a backward pass.
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/kernels/general.cuh"
#include "backends/cuda/launchers.h"
#include "contract/softmax.h"

namespace cascadekv::cuda {
namespace {

using general::element;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

__device__ int lane() { return threadIdx.x % kWarpSize; }

__device__ float warp_sum(float value) {
  return general::across_warp(value, [](float a, float b) { return a + b; });
}

/// Floats that are not negative have the order of their bits. NaN is left out.
__device__ void raise(float& bound, float value) {
  if (value > __ldcg(&bound)) atomicMax(reinterpret_cast<int*>(&bound), __float_as_int(value));
}

/// A warp for each token and head.
__global__ __launch_bounds__(kThreads) void record_kernel(const __grid_constant__ BackwardRun run) {
  wait_for_earlier_kernels();
  const BackwardArguments& arguments = run.arguments;
  const int64_t number = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const auto index = static_cast<int32_t>(number / arguments.heads.q_heads);
  const auto head = static_cast<int32_t>(number % arguments.heads.q_heads);
  if (index >= run.token_count) return;
  const TreeToken token = run.tokens[index];
  const bool measures_v = run.bounds != nullptr && head < arguments.heads.kv_heads;
  float delta = 0;
  float gradient_squares = 0;
  float v_squares = 0;
#pragma unroll 4
  for (int channel = lane(); channel < arguments.heads.v_dim; channel += kWarpSize) {
    const float gradient = element(arguments.grad_state.out, token.row, head, channel);
    const float v = measures_v ? element(arguments.v, token.row, head, channel) : 0.0F;
    delta += gradient * element(arguments.state.out, token.row, head, channel);
    gradient_squares += gradient * gradient;
    v_squares += v * v;
  }
  delta = warp_sum(delta);
  if (arguments.grad_state.lse.data != nullptr) delta -= element(arguments.grad_state.lse, token.row, head);
  if (run.bounds != nullptr) {
    gradient_squares = warp_sum(gradient_squares);
    v_squares = warp_sum(v_squares);
  }
  if (lane() != 0) return;
  run.records[int64_t{head} * run.token_count + index] = {element(arguments.state.lse, token.row, head),
                                                          delta, token.position};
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
  const float gradient[1] = {warp_sum(static_cast<float>(sum))};
  if (lane() == 0) store_floats(arguments.grad_sinks.data, arguments.grad_sinks.dtype, head, gradient, 1);
}

/// A block for each KeySum, KV head and one of dK and dV. A thread takes a pair of channels at a time.
__global__ __launch_bounds__(kThreads) void slot_kernel(const __grid_constant__ BackwardRun run,
                                                        const BackwardShape shape) {
  wait_for_earlier_kernels();
  const Heads& heads = run.arguments.heads;
  const KeySum sum = run.key_sums[blockIdx.x / heads.kv_heads];
  const int kv_head = blockIdx.x % heads.kv_heads;
  const RowsView& target = blockIdx.y == 0 ? run.arguments.grad_k : run.arguments.grad_v;
  const int dim = blockIdx.y == 0 ? heads.qk_dim : heads.v_dim;
  const int tile_floats = shape.rows() * shape.dim;
  for (int offset = 2 * threadIdx.x; offset < tile_floats; offset += 2 * kThreads) {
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

}  // namespace

void prepare_backward(const BackwardRun& run, const Queue& queue) {
  const int q_heads = run.arguments.heads.q_heads;
  if (const int64_t warps = int64_t{run.token_count} * q_heads; warps > 0) {
    launch<record_kernel>(queue, {grid_of(ceil_div<int64_t>(warps, kWarps)), kThreads}, run);
  }
  if (run.arguments.grad_sinks.data != nullptr)
    launch<sink_kernel>(queue, {grid_of(q_heads), kWarpSize}, run);
}

void sum_key_gradients(const BackwardRun& run, const BackwardShape& shape, const Queue& queue) {
  if (run.key_sum_count == 0) return;
  const dim3 grid(grid_of(int64_t{run.key_sum_count} * run.arguments.heads.kv_heads).x, 2);
  launch<slot_kernel>(queue, {grid, kThreads}, run, shape);
}

}  // namespace cascadekv::cuda
