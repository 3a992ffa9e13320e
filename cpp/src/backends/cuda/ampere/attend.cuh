// Attention on mma.sync, for sm_80 and newer. A block runs one task, each warp 16 of its rows, while cp.async
// loads the next step's K and V into the other half of a double buffer. float8 is staged in that half
// instead. There is one variant for each dtype and tile shape, with every feature.
#pragma once

#include "backends/cuda/ampere/mma.cuh"
#include "backends/cuda/device/float8_rows.cuh"
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/device/online_softmax.cuh"
#include "backends/cuda/device/shared_tile.cuh"

namespace cascadekv::cuda::ampere {

/// The double buffer of K, or of V.
template <int kKeys, int kDim>
union KvBuffers {
  static constexpr int kWarpKeys = kKeys / kWarps;

  SharedTile<kKeys, kDim> tiles[2];
  struct {
    SharedTile<kKeys, kDim> tile;
    Float8Rows<kWarpKeys, kDim> staged[kWarps];
  } float8;

  /// Starts loading this warp's keys of a step. Each lane knows the place of one.
  __device__ __forceinline__ void fetch(int buffer, const PagesView& pages, int dim, bool is_float8,
                                        Place place, int kv_head) {
    const int warp = threadIdx.x / kWarpSize;
    if (is_float8) {
      float8.staged[warp].fetch(kv_source<std::uint8_t>(pages, place, kv_head), dim);
    } else {
      tiles[buffer].template gather<kWarpKeys>(warp * kWarpKeys, kv_source(pages, place, kv_head), dim);
    }
  }

  template <DType kDType>
  __device__ __forceinline__ void widen() {
    const int warp = threadIdx.x / kWarpSize;
    float8.staged[warp].template widen<kDType>(float8.tile, warp * kWarpKeys);
  }
};

template <DType kDType, int kQkDim, int kVDim>
struct Attention {
  static constexpr TileShape kShape = kTileShapes[shape_index(kTileShapes, kQkDim, kVDim)];
  static constexpr int kKeys = kShape.keys;
  static constexpr int kBlocks = kShape.blocks;
  static constexpr int kWarpKeys = kKeys / kWarps;

  struct SharedStorage {
    SharedTile<kTileRows, kQkDim> q;
    KvBuffers<kKeys, kQkDim> k;
    KvBuffers<kKeys, kVDim> v;
  };
  static_assert(sizeof(SharedStorage) == kShape.shared_bytes());

  static __device__ __forceinline__ void run_task(const Run& run, const Task& task, SharedStorage& shared) {
    const CacheView& cache = run.arguments.cache;
    const WorkItem& item = task.item;
    const int lane = threadIdx.x % kWarpSize;
    const int warp = threadIdx.x / kWarpSize;
    // A narrow task keeps only one warp busy. Rotating which one spreads an SM's blocks over its tensor
    // cores.
    const int first_row = (warp + blockIdx.x) % kWarps * kWarpRows;
    const bool has_rows = first_row < task.rows();

    const bool is_float8 = cache.dtype == DType::float8_e4m3fn;
    const auto locate = [&](int first_key) {
      return place_of(run.schedule, item, first_key + warp * kWarpKeys + lane % kWarpKeys);
    };
    const auto fetch = [&](int buffer, Place place) {
      shared.k.fetch(buffer, cache.k, cache.qk_dim, is_float8, place, task.slice.kv_head);
      shared.v.fetch(buffer, cache.v, cache.v_dim, is_float8, place, task.slice.kv_head);
    };

    OnlineSoftmax<Features::all> softmax(run, task, first_row);
    const void* query = q_source(run.arguments.q, row_of(run.schedule, task, first_row + lane % kWarpRows));
    Place next = locate(item.key_begin);
    wait_for_earlier_kernels();
    fetch(0, next);
    softmax.read_scales(task.slice.kv_head);
    if (has_rows) shared.q.template gather<kWarpRows>(first_row, query, cache.qk_dim);
    next = locate(item.key_begin + kKeys);

    Fragment<kVDim> o{};
    OutputCarry<kVDim> carry;
    for (int key = item.key_begin, buffer = 0; key < item.key_end;
         key += kKeys, buffer ^= is_float8 ? 0 : 1) {
      wait_for_copies();
      __syncthreads();
      if (is_float8) {
        shared.k.template widen<kDType>();
        shared.v.template widen<kDType>();
        __syncthreads();
      }
      if (key + kKeys < item.key_end) fetch(buffer ^ 1, next);
      next = locate(key + 2 * kKeys);
      if (!has_rows) continue;

      if_span_ends<kSpanKeys, kKeys>(item.key_begin, key, item.key_end,
                                     [&](SpanEnd end) { softmax.end_span(o, carry, end); });
      Fragment<kKeys> s = multiply_qk<kDType>(shared.q, first_row, shared.k.tiles[buffer]);
      PackedFragment<kKeys> p;
      softmax.find_max(s, key);
      softmax.template exponentiate<kDType>(s, p, o);
      add_pv<kDType>(o, p, shared.v.tiles[buffer]);
    }
    if (has_rows) softmax.template store<kDType>(o);
  }
};

template <DType kDType, int kQkDim, int kVDim>
__global__ __launch_bounds__(
    kWarps* kWarpSize,
    (Attention<kDType, kQkDim, kVDim>::kBlocks)) void attend_kernel(const __grid_constant__ Run run) {
  using Kernel = Attention<kDType, kQkDim, kVDim>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Kernel::SharedStorage*>(memory);
  for_each_task(run, [&](const Task& task) { Kernel::run_task(run, task, shared); });
}

template <DType kDType, int kQkDim, int kVDim>
std::string_view attend(const Run& run, const Queue& queue) {
  constexpr int kSharedBytes = Attention<kDType, kQkDim, kVDim>::kShape.shared_bytes();
  launch<attend_kernel<kDType, kQkDim, kVDim>, kSharedBytes>(
      queue, {dim3(run.blocks(queue.card)), kWarps * kWarpSize, kSharedBytes}, run);
  static const std::string_view name = variant_name(kDType, kQkDim, kVDim, "all");
  return name;
}

}  // namespace cascadekv::cuda::ampere
