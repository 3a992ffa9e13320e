// Attention on mma.sync for heads of up to 576 and 512 channels. The output does not fit in the registers of
// one warp, so two compute the same softmax, and each sums half of V's channels.
//
// cp.async fills one of two tiles while the products read the other. They hold a step's K and its V in turn.
// In latent attention V is the start of K, so they hold the keys of two steps, and each page is read once.
#include "backends/cuda/ampere/traits.h"
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/device/mma.cuh"
#include "backends/cuda/device/online_softmax.cuh"

namespace cascadekv::cuda::ampere {
namespace {

constexpr int kKeys = kWideKeys;
constexpr int kThreads = 2 * kWarps * kWarpSize;
constexpr int kOwnChannels = kMaxVDim / 2;
constexpr int kGatherRows = kNarrowRows / (2 * kWarps);  // A warp copies this many rows of a tile.

struct SharedStorage {
  SharedTile<kNarrowRows, kMaxQkDim> q;
  SharedTile<kKeys, kMaxQkDim> tiles[2];
};
static_assert(sizeof(SharedStorage) == kWideSharedBytes);

template <DType kDType>
__device__ __forceinline__ void run_task(const Run& run, const Task& task, bool is_latent,
                                         SharedStorage& shared) {
  const CacheView& cache = run.arguments.cache;
  const WorkItem& item = task.item;
  const int warp = threadIdx.x / kWarpSize;
  const int half = warp / kWarps;
  // Each half starts at another warp, so that a narrow task does not use the same tensor core twice.
  const int first_row = (warp + half) % kWarps * kMmaRows;
  const bool has_rows = first_row < task.rows();
  const int first_gathered = warp * kGatherRows;
  const int gathered = first_gathered + threadIdx.x % kGatherRows;

  const auto locate = [&](int first_key) { return place_of(run, item, first_key + gathered); };
  const auto fetch = [&](int tile, bool is_v, Place place) {
    if (first_gathered >= kKeys) return;
    const void* source = kv_source(is_v ? cache.v : cache.k, place, task.slice.kv_head);
    shared.tiles[tile].gather<kGatherRows>(first_gathered, source, is_v ? cache.v_dim : cache.qk_dim);
  };
  // After it, the tile that was being filled may be read, and the other may be filled.
  const auto swap_tiles = [] {
    wait_for_copies();
    __syncthreads();
  };

  OnlineSoftmax<Features::all> softmax(run, task, first_row);
  const void* query = q_source(run.arguments.q, row_of(run.schedule, task, gathered));
  Place place = locate(item.key_begin);
  wait_for_earlier_kernels();
  fetch(0, false, place);
  shared.q.gather<kGatherRows>(first_gathered, query, cache.qk_dim);
  softmax.read_scales(task.slice.kv_head);
  Place next = locate(item.key_begin + kKeys);

  Fragment<kOwnChannels> o[1]{};
  OutputCarry<kOwnChannels> carry;
#pragma unroll 1
  for (int key = item.key_begin, k_tile = 0; key < item.key_end; key += kKeys, k_tile ^= int{is_latent}) {
    const bool has_next = key + kKeys < item.key_end;
    swap_tiles();
    if (!is_latent || has_next) fetch(k_tile ^ 1, !is_latent, is_latent ? next : place);
    place = next;
    next = locate(key + 2 * kKeys);

    PackedFragment<kKeys> p[1]{};
    if (has_rows) {
      if_span_ends<span_keys(kDType), kKeys>(item.key_begin, key, item.key_end,
                                             [&](SpanEnd end) { softmax.end_span(o[0], carry, end); });
      Fragment<kKeys> s[1];
      multiply_qk<kDType>(s, shared.q.from_row(first_row), shared.tiles[k_tile]);
      softmax.to_logits(s[0], key);
      softmax.weigh<kDType>(s[0], p[0], o[0]);
    }
    if (!is_latent) {
      swap_tiles();
      if (has_next) fetch(k_tile, false, place);
    }
    const auto& values = shared.tiles[is_latent ? k_tile : k_tile ^ 1];
    if (has_rows) add_pv<kDType>(o, p, values.slice<kOwnChannels>(half));
  }
  if (has_rows) softmax.store<kDType>(o[0], half * kOwnChannels);
}

template <DType kDType>
__global__ __launch_bounds__(kThreads) void wide_kernel(const __grid_constant__ Run run,
                                                        const bool is_latent) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage*>(memory);
  for_each_task(run, [&](const Task& task) { run_task<kDType>(run, task, is_latent, shared); });
}

template <DType kDType>
std::string_view launch_wide(const Run& run, const Queue& queue) {
  const bool is_latent = run.arguments.cache.is_latent();
  launch<wide_kernel<kDType>, kWideSharedBytes>(
      queue, {dim3(run.blocks(queue.card)), kThreads, kWideSharedBytes}, run, is_latent);
  static const std::string_view names[] = {variant_name(kDType, kMaxQkDim, kMaxVDim, "all"),
                                           variant_name(kDType, kMaxQkDim, kMaxVDim, "latent+all")};
  return names[is_latent];
}

}  // namespace

std::string_view attend_wide(const Run& run, const Queue& queue) {
  return run.arguments.q.dtype == DType::float16 ? launch_wide<DType::float16>(run, queue)
                                                 : launch_wide<DType::bfloat16>(run, queue);
}

}  // namespace cascadekv::cuda::ampere
