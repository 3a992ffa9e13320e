// Attention on mma.sync, for sm_80 and newer. A block runs one task, each warp 16 of its rows, while the
// next step's keys and values arrive in the other half of a double buffer. float8 ones wait there to be
// widened.
#pragma once

#include "backends/cuda/device/float8_rows.cuh"
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/device/online_softmax.cuh"
#include "backends/cuda/device/shared_tile.cuh"

namespace cascadekv::cuda::ampere {

inline constexpr int kWarpRows = 16;
inline constexpr int kWarps = kTileRows / kWarpRows;

/// Four 8 x 8 matrices, whose rows lanes 0-7, 8-15, 16-23 and 24-31 address.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t address) {
#define CASCADEKV_LDMATRIX(modifier)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                           \
               : "r"(address)                                                                 \
               : "memory")
  if constexpr (kTransposed) {
    CASCADEKV_LDMATRIX(".trans");
  } else {
    CASCADEKV_LDMATRIX("");
  }
#undef CASCADEKV_LDMATRIX
}

/// sums [16, 8] += left [16, 16] x right [16, 8]
template <DType kDType>
__device__ __forceinline__ void multiply_add(float* sums, const uint32_t* left, const uint32_t* right) {
#define CASCADEKV_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if constexpr (kDType == DType::float16) {
    CASCADEKV_MMA("f16");
  } else {
    CASCADEKV_MMA("bf16");
  }
#undef CASCADEKV_MMA
}

template <DType kDType, int kDim>
struct Attention {
  static constexpr int kKeys = keys_per_step(kDim);
  using KeyTile = SharedTile<kKeys, kDim>;

  static constexpr int kWarpKeys = kKeys / kWarps;

  /// For keys, or for values.
  union Buffers {
    KeyTile tiles[2];
    struct {
      KeyTile tile;
      Float8Rows<kWarpKeys, kDim> arriving[kWarps];
    } float8;
  };

  struct Shared {
    SharedTile<kTileRows, kDim> queries;
    Buffers keys;
    Buffers values;
  };
  static_assert(sizeof(Shared) == shared_bytes(kDim));

  static __device__ __forceinline__ Fragment<kKeys> score(const Shared& shared, int first_row,
                                                          const KeyTile& keys) {
    const int lane = threadIdx.x % kWarpSize;
    Fragment<kKeys> scores{};
#pragma unroll
    for (int chunk = 0; chunk < kDim / 8; chunk += 2) {
      uint32_t left[4];
      load_matrices<false>(left, shared.queries.address(first_row + lane % 16, chunk + lane / 16));
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t right[4];
        load_matrices<false>(right, keys.address(key + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
        multiply_add<kDType>(scores.values + key / 2, left, right);
        multiply_add<kDType>(scores.values + key / 2 + 4, left, right + 2);
      }
    }
    return scores;
  }

  static __device__ __forceinline__ void add_values(Fragment<kDim>& sums,
                                                    const PackedFragment<kKeys>& weights,
                                                    const KeyTile& values) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int chunk = 0; chunk < kDim / 8; chunk += 2) {
        uint32_t right[4];
        load_matrices<true>(right, values.address(key + lane % 16, chunk + lane / 16));
        multiply_add<kDType>(sums.values + 4 * chunk, weights.pairs + key / 4, right);
        multiply_add<kDType>(sums.values + 4 * chunk + 4, weights.pairs + key / 4, right + 2);
      }
    }
  }

  static __device__ __forceinline__ void run_task(const Run& run, const Task& task, Shared& shared) {
    const CacheView& cache = run.arguments.cache;
    const int lane = threadIdx.x % kWarpSize;
    const int warp = threadIdx.x / kWarpSize;
    // A narrow task busies one warp. Rotating it spreads the blocks of a multiprocessor over its tensor
    // cores.
    const int first_row = (warp + blockIdx.x) % kWarps * kWarpRows;
    const bool has_rows = first_row < task.rows();

    const bool is_float8 = cache.dtype == DType::float8_e4m3fn;
    const auto locate = [&](int first_key) {
      return place_of(run.schedule, task.item, first_key + warp * kWarpKeys + lane % kWarpKeys);
    };
    const auto fetch_into = [&](Buffers& buffers, const PagesView& pages, int buffer, Place place) {
      const int kv_head = task.slice.kv_head;
      if (is_float8) {
        buffers.float8.arriving[warp].fetch(key_source<std::uint8_t>(pages, place, kv_head), cache.qk_dim);
      } else {
        buffers.tiles[buffer].template gather<kWarpKeys>(warp * kWarpKeys, key_source(pages, place, kv_head),
                                                         cache.qk_dim);
      }
    };
    const auto fetch = [&](int buffer, Place place) {
      fetch_into(shared.keys, cache.k, buffer, place);
      fetch_into(shared.values, cache.v, buffer, place);
    };

    OnlineSoftmax<true> softmax(run, task, first_row);
    const void* query =
        query_source(run.arguments.q, row_of(run.schedule, task, first_row + lane % kWarpRows));
    Place next = locate(task.item.key_begin);
    wait_for_earlier_kernels();
    fetch(0, next);
    softmax.read_scales(task.slice.kv_head);
    if (has_rows) shared.queries.template gather<kWarpRows>(first_row, query, cache.qk_dim);
    next = locate(task.item.key_begin + kKeys);

    Fragment<kDim> sums{};
    int buffer = 0;
    for (int first_key = task.item.key_begin; first_key < task.item.key_end;
         first_key += kKeys, buffer ^= is_float8 ? 0 : 1) {
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncthreads();
      if (is_float8) {
        for (Buffers* buffers : {&shared.keys, &shared.values}) {
          buffers->float8.arriving[warp].template widen<kDType>(buffers->float8.tile, warp * kWarpKeys);
        }
        __syncthreads();
      }
      if (first_key + kKeys < task.item.key_end) fetch(buffer ^ 1, next);
      next = locate(first_key + 2 * kKeys);
      if (!has_rows) continue;

      Fragment<kKeys> scores = score(shared, first_row, shared.keys.tiles[buffer]);
      PackedFragment<kKeys> weights;
      softmax.survey(scores, first_key);
      softmax.template weigh<kDType>(scores, weights, sums);
      add_values(sums, weights, shared.values.tiles[buffer]);
    }
    if (has_rows) softmax.template store<kDType>(sums);
  }
};

template <DType kDType, int kDim>
__global__ __launch_bounds__(kWarps* kWarpSize) void attend_kernel(const __grid_constant__ Run run) {
  using Kernel = Attention<kDType, kDim>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  for_each_task(run, [&](const Task& task) { Kernel::run_task(run, task, shared); });
}

template <DType kDType, int kDim>
std::string_view attend(const Run& run, const Queue& queue) {
  constexpr int kShared = shared_bytes(kDim);
  launch<attend_kernel<kDType, kDim>, kShared>(
      queue, {dim3(run.blocks(queue.card)), kWarps * kWarpSize, kShared}, run);
  return "gather";
}

}  // namespace cascadekv::cuda::ampere
