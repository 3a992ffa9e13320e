// Attention in plain float32 arithmetic, for any dtype, dim, layout and alignment. A block takes 16 rows of a
// task. A lane owns one key while scoring, and four channels of every 128 while adding values.
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/device/rows.cuh"

namespace cascadekv::cuda::general {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpRows = kTileRows / kWarps;
constexpr int kChunk = 4 * kWarpSize;  // Channels staged at a time.
constexpr int kMaxChunks = kMaxHeadDim / kChunk;
constexpr int kPitch = kChunk + 4;  // Lanes that read different keys hit different banks.
static_assert(kKeysPerStep == kWarpSize);

constexpr int shared_bytes(int chunks) {
  return (kKeysPerStep * kPitch + kTileRows * chunks * kChunk) * sizeof(float);
}

template <typename Combine>
__device__ float across_warp(float value, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// The block widens one chunk of a step's keys into `staged` [keys, kPitch]. Lane i knows where key i is.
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

/// The running softmax of one row. Its total is of this lane's keys only.
struct RowState {
  Row row;
  float peak = -kInfinity;
  float total = 0;
  float decay = 0;

  __device__ float weigh(const AttendArguments& arguments, float score, int key) {
    const ScoreEditor editor(arguments, row);
    if (arguments.softcap != 0) score = editor.capped(score);
    const bool is_visible = key >= row.query.visible_begin && key < row.query.visible_end;
    if (editor.masks_before(key + 1)) editor.with_mask([&](auto masked) { score = masked(score, key); });
    if (!is_visible) score = -kInfinity;

    const float previous = peak;
    peak = fmaxf(peak, across_warp(score, [](float a, float b) { return fmaxf(a, b); }));
    decay = fast_exp2((previous - shift_for(peak)) * kLog2E);
    const float weight = fast_exp2((score - shift_for(peak)) * kLog2E);
    total = fmaf(total, decay, weight);
    return weight;
  }
};

template <DType kDType, int kChunks>
__device__ __forceinline__ void run_task(const Run& run, const Task& task) {
  extern __shared__ float4 memory[];
  const AttendArguments& arguments = run.arguments;
  const CacheView& cache = arguments.cache;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  float* staged = reinterpret_cast<float*>(memory);
  float* queries = staged + kKeysPerStep * kPitch + warp * kWarpRows * kChunks * kChunk;  // This warp's.

  RowState states[kWarpRows];
#pragma unroll
  for (int index = 0; index < kWarpRows; ++index) {
    const Row row = states[index].row =
        row_of(run.schedule, task, blockIdx.y * kTileRows + index * kWarps + warp);
    if (row.is_padding()) continue;
    const int64_t offset = arguments.q.offset(row.query.row, row.head);
    for (int channel = lane; channel < kChunks * kChunk; channel += kWarpSize) {
      queries[index * kChunks * kChunk + channel] =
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
  float sums[kWarpRows][kChunks][4] = {};
  for (int first_key = task.item.key_begin; first_key < task.item.key_end; first_key += kKeysPerStep) {
    const Place place = place_of(run.schedule, task.item, first_key + lane);
    float weights[kWarpRows] = {};
    for (int first = 0; first < cache.qk_dim; first += kChunk) {
      stage<kDType>(staged, cache.k, place, task.slice.kv_head, first, cache.qk_dim);
      for (int channel = 0; channel < min(kChunk, cache.qk_dim - first); channel += 4) {
        const float4 k = *reinterpret_cast<const float4*>(staged + lane * kPitch + channel);
        for_each_row([&](int index) {
          const float4 q =
              *reinterpret_cast<const float4*>(queries + index * kChunks * kChunk + first + channel);
          weights[index] += fmaf(q.x, k.x, q.y * k.y) + fmaf(q.z, k.z, q.w * k.w);
        });
      }
    }
    for_each_row([&](int index) {
      weights[index] = states[index].weigh(arguments, weights[index] * scale, first_key + lane);
    });

#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk * kChunk >= cache.qk_dim) break;
      stage<kDType>(staged, cache.v, place, task.slice.kv_head, chunk * kChunk, cache.qk_dim);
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
          sums[index][chunk][part] = fmaf(sums[index][chunk][part], states[index].decay, added[index][part]);
        }
      });
    }
  }

  for_each_row([&](int index) {
    const RowState& state = states[index];
    const float total = across_warp(state.total, [](float a, float b) { return a + b; });
    const Target target =
        target_of(run, task.item.split, state.row, shift_for(state.peak) * kLog2E, total, lane == 0);
#pragma unroll
    for (int part = 0; part < 4 * kChunks; ++part) {
      const int channel = part / 4 * kChunk + 4 * lane + part % 4;
      const float value[1] = {sums[index][part / 4][part % 4]};
      if (channel < cache.qk_dim)
        store_floats(target.data, target.dtype, target.offset + channel, value,
                     target.factor * cache.v_scale[task.slice.kv_head]);
    }
  });
}

template <DType kDType, int kChunks>
__global__ __launch_bounds__(kWarps* kWarpSize) void attend_kernel(const __grid_constant__ Run run) {
  for_each_task(run, [&](const Task& task) {
    wait_for_earlier_kernels();
    if (blockIdx.y * kTileRows < task.rows()) run_task<kDType, kChunks>(run, task);
  });
}

template <DType kDType, int kChunks>
void launch_with(const Run& run, int tile_rows, const Queue& queue) {
  constexpr int kShared = shared_bytes(kChunks);
  const dim3 grid(run.blocks(queue.card), tile_rows / kTileRows);
  launch<attend_kernel<kDType, kChunks>, kShared>(queue, {grid, kWarps * kWarpSize, kShared}, run);
}

}  // namespace

std::string_view attend(const Run& run, int tile_rows, const Queue& queue) {
  const auto launch_for = [&](auto dtype) {
    if (run.arguments.cache.qk_dim <= kChunk) {
      launch_with<dtype(), 1>(run, tile_rows, queue);
    } else {
      launch_with<dtype(), kMaxChunks>(run, tile_rows, queue);
    }
  };
  if (run.arguments.cache.dtype == DType::float8_e4m3fn) {
    launch_for(std::integral_constant<DType, DType::float8_e4m3fn>{});
  } else {
    with_dtype(run.arguments.cache.dtype, launch_for);
  }
  return run.arguments.cache.qk_dim <= kChunk ? "dim128" : "dim512";
}

}  // namespace cascadekv::cuda::general
