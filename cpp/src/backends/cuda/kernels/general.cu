// Attention in plain float32 arithmetic, for any dtype, dim, layout and alignment. A block takes 16 rows of a
// task. A lane owns one key in Q K^T, and four channels of every 128 in P V.
#include "backends/cuda/device/carry.cuh"
#include "backends/cuda/device/epilogue.cuh"
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/device/logits.cuh"
#include "backends/cuda/kernels/general.cuh"

namespace cascadekv::cuda::general {
namespace {

static_assert(kWarpRows == 4, "a Quad of the carry has one sum for each row");

constexpr int shared_bytes(int chunks) {
  return (kKeysPerStep * kPitch + kTileRows * chunks * kChunkChannels) * sizeof(float);
}

/// The block widens one chunk of a step's K or V into `staged` [keys, kPitch]. Lane i knows where key i is.
template <DType kDType>
__device__ void stage(float* staged, const PagesView& pages, Place place, int kv_head, int first_channel,
                      int dim) {
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const auto* own =
      static_cast<const Element<kDType>*>(pages.data) + pages.offset(place.page, place.slot, kv_head);
  const auto own_bits = place.page == Place::kNowhere ? 0 : reinterpret_cast<unsigned long long>(own);
  Element<kDType> loaded[kKeysPerStep / kWarps][4];
#pragma unroll
  for (int index = 0; index < kKeysPerStep / kWarps; ++index) {
    const auto* key =
        reinterpret_cast<const Element<kDType>*>(__shfl_sync(kAllLanes, own_bits, index * kWarps + warp));
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int channel = first_channel + part * kWarpSize + lane;
      loaded[index][part] =
          key != nullptr && channel < dim ? key[pages.channel_offset(channel)] : Element<kDType>(0.0F);
    }
  }
  __syncthreads();
#pragma unroll
  for (int index = 0; index < kKeysPerStep / kWarps; ++index) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      staged[(index * kWarps + warp) * kPitch + part * kWarpSize + lane] =
          static_cast<float>(loaded[index][part]);
    }
  }
  __syncthreads();
}

/// The online softmax of one row. Each lane has one key of a step.
struct RowState {
  Row row;
  float row_max = -kInfinity;
  float row_sum = 0;  // Of this lane's keys only.
  float rescale = 0;  // Brings the sums of the earlier steps to the latest row_max.

  /// Returns the key's weight, exp(logit - row_max).
  __device__ float exponentiate(const AttendArguments& arguments, float logit, int key) {
    if (arguments.softcap != 0) logit = SoftCap(arguments.softcap).apply(logit);
    if (arguments.alibi_slopes != nullptr) logit = Alibi(arguments, row).apply(logit, key);
    const MaskRow mask(arguments, row);
    if (arguments.mask.dtype != DType::boolean) {
      mask.visit_biases([&](auto biased) { logit = biased(logit, key); });
    } else if (mask.hides(key)) {
      logit = -kInfinity;
    }
    if (key < row.query.visible_begin || key >= row.query.visible_end) logit = -kInfinity;

    const float previous = row_max;
    row_max = fmaxf(row_max, across_warp(logit, [](float a, float b) { return fmaxf(a, b); }));
    rescale = fast_exp2((previous - shift_for(row_max)) * kLog2E);
    const float weight = fast_exp2((logit - shift_for(row_max)) * kLog2E);
    row_sum = fmaf(row_sum, rescale, weight);
    return weight;
  }
};

template <DType kDType, int kQkChunks, int kVChunks>
__device__ __forceinline__ void run_task(const Run& run, const Task& task) {
  extern __shared__ float4 memory[];
  const AttendArguments& arguments = run.arguments;
  const CacheView& cache = arguments.cache;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  float* staged = reinterpret_cast<float*>(memory);
  float* queries =
      staged + kKeysPerStep * kPitch + warp * kWarpRows * kQkChunks * kChunkChannels;  // This warp's.

  RowState states[kWarpRows];
#pragma unroll
  for (int index = 0; index < kWarpRows; ++index) {
    const Row row = states[index].row =
        row_of(run.schedule, task, blockIdx.y * kTileRows + index * kWarps + warp);
    if (row.is_padding()) continue;
    const int64_t offset = arguments.q.offset(row.query.row, row.head);
    for (int channel = lane; channel < kQkChunks * kChunkChannels; channel += kWarpSize) {
      queries[index * kQkChunks * kChunkChannels + channel] =
          channel < cache.qk_dim ? load_float(arguments.q.data, arguments.q.dtype, offset + channel) : 0.0F;
    }
  }
  const auto for_each_row = [&](auto action) {
#pragma unroll
    for (int index = 0; index < kWarpRows; ++index) {
      if (!states[index].row.is_padding()) action(index);
    }
  };

  const float scale = arguments.scale * cache.k_scale[task.slice.kv_head];
  float sums[4 * kVChunks * kWarpRows] = {};  // [channels, rows]
  Carry<4 * kVChunks * kWarpRows> carry;
  for (int first_key = task.item.key_begin; first_key < task.item.key_end; first_key += kKeysPerStep) {
    if_span_ends<kSpanKeys, kKeysPerStep>(task.item.key_begin, first_key, task.item.key_end,
                                          [&](SpanEnd end) {
                                            Quad row_sums;
                                            Quad offsets;
#pragma unroll
                                            for (int index = 0; index < kWarpRows; ++index) {
                                              row_sums.items[index] = states[index].row_sum;
                                              offsets.items[index] = -states[index].row_max * kLog2E;
                                            }
                                            carry.exchange(sums, row_sums, offsets, end);
#pragma unroll
                                            for (int index = 0; index < kWarpRows; ++index)
                                              states[index].row_sum = row_sums.items[index];
                                          });
    const Place place = place_of(run, task.item, first_key + lane);
    float weights[kWarpRows] = {};
    for (int first = 0; first < cache.qk_dim; first += kChunkChannels) {
      stage<kDType>(staged, cache.k, place, task.slice.kv_head, first, cache.qk_dim);
      for (int channel = 0; channel < min(kChunkChannels, cache.qk_dim - first); channel += 4) {
        const float4 k = *reinterpret_cast<const float4*>(staged + lane * kPitch + channel);
        for_each_row([&](int index) {
          const float4 q = *reinterpret_cast<const float4*>(queries + index * kQkChunks * kChunkChannels +
                                                            first + channel);
          weights[index] += fmaf(q.x, k.x, q.y * k.y) + fmaf(q.z, k.z, q.w * k.w);
        });
      }
    }
    for_each_row([&](int index) {
      weights[index] = states[index].exponentiate(arguments, weights[index] * scale, first_key + lane);
    });

#pragma unroll
    for (int chunk = 0; chunk < kVChunks; ++chunk) {
      if (chunk * kChunkChannels >= cache.v_dim) break;
      stage<kDType>(staged, cache.v, place, task.slice.kv_head, chunk * kChunkChannels, cache.v_dim);
      float added[kWarpRows][4] = {};  // A step is summed apart, which keeps long sums accurate.
#pragma unroll 4
      for (int key = 0; key < kKeysPerStep; ++key) {
        const auto v = Stored<DType::float32, 4>::load(staged, key * kPitch + 4 * lane);
        for_each_row([&](int index) {
          const float weight = __shfl_sync(kAllLanes, weights[index], key);
#pragma unroll
          for (int part = 0; part < 4; ++part) added[index][part] = fmaf(weight, v[part], added[index][part]);
        });
      }
      for_each_row([&](int index) {
#pragma unroll
        for (int part = 0; part < 4; ++part) {
          float& sum = sums[(4 * chunk + part) * kWarpRows + index];
          sum = fmaf(sum, states[index].rescale, added[index][part]);
        }
      });
    }
  }

  const float v_scale = cache.v_scale[task.slice.kv_head];
  for_each_row([&](int index) {
    const RowState& state = states[index];
    const float row_sum = across_warp(state.row_sum, [](float a, float b) { return a + b; });
    const Target target =
        target_of(run, task.item.split, state.row, shift_for(state.row_max) * kLog2E, row_sum, lane == 0);
#pragma unroll
    for (int part = 0; part < 4 * kVChunks; ++part) {
      const int channel = part / 4 * kChunkChannels + 4 * lane + part % 4;
      const float value[1] = {sums[part * kWarpRows + index] * target.factor};
      if (channel < cache.v_dim)
        store_floats(target.data, target.dtype, target.offset + channel, value, v_scale);
    }
  });
}

template <DType kDType, int kQkChunks, int kVChunks>
__global__ __launch_bounds__(kWarps* kWarpSize) void attend_kernel(const __grid_constant__ Run run) {
  for_each_task(run, [&](const Task& task) {
    wait_for_earlier_kernels();
    if (blockIdx.y * kTileRows < task.rows()) run_task<kDType, kQkChunks, kVChunks>(run, task);
  });
}

template <DType kDType, int kQkChunks, int kVChunks>
std::string_view launch_with(const Run& run, int tile_rows, const Queue& queue) {
  constexpr int kShared = shared_bytes(kQkChunks);
  const dim3 grid(run.blocks(queue.card), tile_rows / kTileRows);
  launch<attend_kernel<kDType, kQkChunks, kVChunks>, kShared>(queue, {grid, kWarps * kWarpSize, kShared},
                                                              run);
  static const std::string_view name =
      variant_name(kDType, kQkChunks * kChunkChannels, kVChunks * kChunkChannels, "all");
  return name;
}

}  // namespace

std::string_view attend(const Run& run, int tile_rows, const Queue& queue) {
  const CacheView& cache = run.arguments.cache;
  std::string_view variant;
  const auto launch_for = [&](auto dtype) {
    const int chunks = ceil_div(std::max(cache.qk_dim, cache.v_dim), kChunkChannels);
    if (chunks == 1) {
      variant = launch_with<dtype(), 1, 1>(run, tile_rows, queue);
    } else if (chunks <= kMaxVChunks) {
      variant = launch_with<dtype(), kMaxVChunks, kMaxVChunks>(run, tile_rows, queue);
    } else {
      variant = launch_with<dtype(), kMaxQkChunks, kMaxVChunks>(run, tile_rows, queue);
    }
  };
  if (cache.dtype == DType::float8_e4m3fn) {
    launch_for(std::integral_constant<DType, DType::float8_e4m3fn>{});
  } else {
    with_dtype(cache.dtype, launch_for);
  }
  return variant;
}

}  // namespace cascadekv::cuda::general
