// Attention on tensor cores for heads of up to 576 and 512 channels, for both families. The output does not
// fit in the registers of one warpgroup, so two compute the same softmax, and each sums half of V's channels.
//
// cp.async fills one of two tiles while the products read the other. They hold a step's K and its V in turn.
// In latent attention V is the start of K, so they hold the keys of two steps, and each page is read once.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/device/online_softmax.cuh"
#include "backends/cuda/device/shared_tile.cuh"
#include "backends/cuda/device/wide_traits.h"

namespace cascadekv::cuda {
namespace wide {

inline constexpr int kWarpgroupThreads = kTileRows / kWarpRows * kWarpSize;
inline constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
inline constexpr int kOwnChannels = kVDim / kWarpgroups;
inline constexpr int kGatherRows = 8;  ///< A warp copies this many rows of a tile.
static_assert(kTileRows == kGatherRows * kThreads / kWarpSize);

template <int kKeys>
struct SharedStorage {
  SharedTile<kTileRows, kQkDim> q;
  SharedTile<kKeys, kQkDim> tiles[2];
};

template <typename Products, DType kDType>
__device__ __forceinline__ void run_task(const Run& run, const Task& task, bool is_latent,
                                         SharedStorage<Products::kWideKeys>& shared) {
  constexpr int kKeys = Products::kWideKeys;
  const CacheView& cache = run.arguments.cache;
  const WorkItem& item = task.item;
  const int warpgroup = threadIdx.x / kWarpgroupThreads;
  const int first_gathered = threadIdx.x / kWarpSize * kGatherRows;
  const int gathered = first_gathered + threadIdx.x % kGatherRows;
  const bool has_rows = __shfl_sync(kAllLanes, int{Products::first_row() < task.rows()}, 0) != 0;
  const bool multiplies = Products::kNeedsIdleWarps || has_rows;

  const auto locate = [&](int first_key) { return place_of(run.schedule, item, first_key + gathered); };
  const auto fetch = [&](int tile, bool is_v, Place place) {
    if (first_gathered >= kKeys) return;
    const void* source = kv_source(is_v ? cache.v : cache.k, place, task.slice.kv_head);
    shared.tiles[tile].template gather<kGatherRows>(first_gathered, source,
                                                    is_v ? cache.v_dim : cache.qk_dim);
  };
  // After it, the tile that was being filled may be read, and the other may be filled.
  const auto swap_tiles = [] {
    wait_for_copies();
    Products::publish_copies();
    __syncthreads();
  };

  OnlineSoftmax<Features::all> softmax(run, task, Products::first_row(), has_rows ? 2 : 0);
  const void* query = q_source(run.arguments.q, row_of(run.schedule, task, gathered));
  Place place = locate(item.key_begin);
  wait_for_earlier_kernels();
  fetch(0, false, place);
  shared.q.template gather<kGatherRows>(first_gathered, query, cache.qk_dim);
  softmax.read_scales(task.slice.kv_head);
  Place next = locate(item.key_begin + kKeys);

  Fragment<kOwnChannels> o{};
  OutputCarry<kOwnChannels> carry;
#pragma unroll 1
  for (int key = item.key_begin, k_tile = 0; key < item.key_end; key += kKeys, k_tile ^= int{is_latent}) {
    const bool has_next = key + kKeys < item.key_end;
    swap_tiles();
    if (!is_latent || has_next) fetch(k_tile ^ 1, !is_latent, is_latent ? next : place);
    place = next;
    next = locate(key + 2 * kKeys);

    PackedFragment<kKeys> p{};
    if (multiplies) {
      if_span_ends<kSpanKeys, kKeys>(item.key_begin, key, item.key_end,
                                     [&](SpanEnd end) { softmax.end_span(o, carry, end); });
      Fragment<kKeys> s;
      Products::template start_dots<kDType>(s, shared.q, shared.tiles[k_tile]);
      Products::template wait<0>(s);
      softmax.find_max(s, key);
      softmax.template exponentiate<kDType>(s, p, o);
    }
    if (!is_latent) {
      swap_tiles();
      if (has_next) fetch(k_tile, false, place);
    }
    if (multiplies) {
      const auto& values = shared.tiles[is_latent ? k_tile : k_tile ^ 1];
      Products::template start_sums<kDType>(o, p, values.template slice<kOwnChannels>(warpgroup));
      Products::template wait<0>(o);
    }
  }
  softmax.template store<kDType>(o, warpgroup * kOwnChannels);
}

template <typename Products, DType kDType>
__global__ __launch_bounds__(kThreads) void attend_kernel(const __grid_constant__ Run run,
                                                          const bool is_latent) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Products::kWideKeys>*>(memory);
  for_each_task(run, [&](const Task& task) { run_task<Products, kDType>(run, task, is_latent, shared); });
}

template <typename Products, DType kDType>
std::string_view attend(const Run& run, const Queue& queue) {
  constexpr int kShared = shared_bytes(Products::kWideKeys);
  static_assert(sizeof(SharedStorage<Products::kWideKeys>) == kShared);
  const bool is_latent = run.arguments.cache.is_latent();
  launch<attend_kernel<Products, kDType>, kShared>(queue, {dim3(run.blocks(queue.card)), kThreads, kShared},
                                                   run, is_latent);
  static const std::string_view names[] = {variant_name(kDType, kQkDim, kVDim, "wide"),
                                           variant_name(kDType, kQkDim, kVDim, "latent")};
  return names[is_latent];
}

}  // namespace wide

template <typename Products>
std::string_view launch_wide(const Run& run, const Queue& queue) {
  return run.arguments.q.dtype == DType::float16 ? wide::attend<Products, DType::float16>(run, queue)
                                                 : wide::attend<Products, DType::bfloat16>(run, queue);
}

}  // namespace cascadekv::cuda
