// Attention on mma.sync, for sm_80 and newer. A block runs one task, each warp 16 or 32 of its rows, while
// cp.async loads the next steps' K and V into a circular buffer. Each dtype and tile shape has a plain
// variant, and one with every feature.
#pragma once

#include <utility>

#include "backends/cuda/ampere/traits.h"
#include "backends/cuda/device/float8_rows.cuh"
#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/device/mma.cuh"
#include "backends/cuda/device/online_softmax.cuh"

namespace cascadekv::cuda::ampere {

/// A circular buffer of tiles, which hold a step's K and its V in turn. One is read while the others load.
/// float8 takes turns in all tiles but the last, and is widened into that one.
template <DType kDType, int kKeys, int kDim, int kTiles, bool kTakesFloat8>
class KvRing {
 public:
  static constexpr int kWarpKeys = kKeys / kWarps;
  static constexpr int kLoading = kTiles - 1;

  struct Storage {
    SharedTile<kKeys, kDim> tiles[kTiles];
  };

  __device__ KvRing(Storage& storage, const CacheView& cache, int kv_head)
      : storage_(storage), cache_(cache), kv_head_(kv_head) {}

  /// Waits for the oldest tile, which frees the one that was read before it.
  __device__ __forceinline__ const SharedTile<kKeys, kDim>& take() {
    wait_for_copy_groups<kLoading - 1>();
    __syncthreads();
    if (!is_float8()) return storage_.tiles[free_ == kLoading ? 0 : free_ + 1];
    widen_rows<kDType, kWarpKeys>(storage_.tiles[kLoading], staged(), warp() * kWarpKeys);
    __syncthreads();
    return storage_.tiles[kLoading];
  }

  /// Starts loading this warp's keys or values into the free tile, if they exist. A lane has the place of
  /// one.
  __device__ __forceinline__ void load(bool is_v, Place place, bool exists) {
    const PagesView& pages = is_v ? cache_.v : cache_.k;
    const int dim = is_v ? cache_.v_dim : cache_.qk_dim;
    if (exists && is_float8()) {
      staged().template gather<kWarpKeys>(warp() * kWarpKeys, kv_source<std::uint8_t>(pages, place, kv_head_),
                                          dim / 2);
    } else if (exists && dim == kDim && __all_sync(kAllLanes, fits_in_page(place))) {
      const auto page = static_cast<uint32_t>(place.page);
      const auto slot = static_cast<uint32_t>(place.slot - own_key());
      storage_.tiles[free_].template copy_rows<kWarpKeys>(
          warp() * kWarpKeys,
          static_cast<const std::uint16_t*>(pages.data) + pages.offset(page, slot, kv_head_),
          2 * pages.slot_stride);
    } else if (exists) {
      storage_.tiles[free_].template gather<kWarpKeys>(warp() * kWarpKeys, kv_source(pages, place, kv_head_),
                                                       dim);
    }
    commit_copies();
    if (++free_ == (is_float8() ? kLoading : kTiles)) free_ = 0;
  }

 private:
  static __device__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ int own_key() { return threadIdx.x % kWarpKeys; }
  /// If it holds for all of a warp's keys, they exist and lie in one page.
  static __device__ bool fits_in_page(Place place) {
    return place.page != Place::kNowhere && place.slot >= own_key();
  }
  [[nodiscard]] __device__ Float8Tile<kKeys, kDim>& staged() const {
    return reinterpret_cast<Float8Tile<kKeys, kDim>&>(storage_.tiles[free_]);
  }
  [[nodiscard]] __device__ bool is_float8() const {
    return kTakesFloat8 && cache_.dtype == DType::float8_e4m3fn;
  }

  Storage& storage_;
  const CacheView& cache_;
  int kv_head_;
  int free_ = 0;
};

inline constexpr Features kPlain = Features::carry;

template <DType kDType, int kQkDim, int kVDim, Features kFeatures>
struct Attention {
  static constexpr TileShape kShape = kTileShapes[shape_index(kTileShapes, kQkDim, kVDim)];
  static constexpr int kRows = kShape.rows;
  static constexpr int kKeys = kShape.keys;
  static_assert(kQkDim == kVDim && kShape.tiles % 2 == 1);
  using Ring = KvRing<kDType, kKeys, kQkDim, kShape.tiles, includes(kFeatures, Features::scales)>;

  struct SharedStorage {
    SharedTile<kRows, kQkDim> q;
    typename Ring::Storage ring;
  };
  static_assert(sizeof(SharedStorage) == kShape.shared_bytes());

  /// Without the code for two blocks in a warp, a wide task goes over its keys twice.
  static __device__ __forceinline__ void run_task(const Run& run, const Task& task, SharedStorage& shared) {
    constexpr bool kTakesTwoBlocks = kRows > kNarrowRows && kFeatures == kPlain;
    OutputCarry<kVDim> carry[kTakesTwoBlocks ? 2 : 1];
    if constexpr (kTakesTwoBlocks) {
      if (task.rows() > kNarrowRows) return run_rows<0, 1>(run, task, 0, carry, shared);
    }
#pragma unroll 1
    for (int row_begin = 0; row_begin < task.rows(); row_begin += kNarrowRows) {
      if (row_begin > 0) __syncthreads();
      run_rows<0>(run, task, row_begin, carry, shared);
    }
  }

  /// From `row_begin` on, a warp takes a block of 16 rows for each of kBlock.
  template <int... kBlock>
  static __device__ __forceinline__ void run_rows(const Run& run, const Task& task, int row_begin,
                                                  OutputCarry<kVDim>* carry, SharedStorage& shared) {
    constexpr int kBlocks = sizeof...(kBlock);
    constexpr int kOwnRows = kBlocks * kMmaRows;
    const CacheView& cache = run.arguments.cache;
    const WorkItem& item = task.item;
    const int lane = threadIdx.x % kWarpSize;
    const int warp = warp_uniform(threadIdx.x / kWarpSize);
    // A narrow task keeps only one warp busy. Rotating which one spreads an SM's blocks over its tensor
    // cores.
    const int first_row = row_begin + (warp + blockIdx.x) % kWarps * kOwnRows;
    const bool has_rows = first_row < task.rows();

    OnlineSoftmax<kFeatures, kBlocks == 1> softmax[]{{run, task, first_row + kBlock * kMmaRows}...};
    const void* query = q_source(run.arguments.q, row_of(run.schedule, task, first_row + lane % kOwnRows));
    const auto locate = [&](int first_key) {
      return place_of(run, item, first_key + warp * Ring::kWarpKeys + lane % Ring::kWarpKeys);
    };
    Place next = locate(item.key_begin);
    wait_for_earlier_kernels();
    (softmax[kBlock].read_scales(task.slice.kv_head), ...);
    if (has_rows) shared.q.template gather<kOwnRows>(first_row, query, cache.qk_dim);

    Ring ring(shared.ring, cache, task.slice.kv_head);
    constexpr int kAhead = Ring::kLoading / 2 * kKeys;
#pragma unroll 1
    for (int key = item.key_begin; key < item.key_begin + kAhead; key += kKeys) {
      ring.load(false, next, key < item.key_end);
      ring.load(true, next, key < item.key_end);
      next = locate(key + kKeys);
    }

    Fragment<kVDim> o[kBlocks]{};
#pragma unroll 1
    for (int key = item.key_begin; key < item.key_end; key += kKeys) {
      const auto& k = ring.take();
      ring.load(false, next, key + kAhead < item.key_end);
      PackedFragment<kKeys> p[kBlocks];
      if (has_rows) {
        if_span_ends<span_keys(kDType), kKeys>(item.key_begin, key, item.key_end, [&](SpanEnd end) {
          (softmax[kBlock].end_span(o[kBlock], carry[kBlock], end), ...);
        });
        Fragment<kKeys> s[kBlocks];
        multiply_qk<kDType>(s, shared.q.from_row(first_row), k);
        (softmax[kBlock].to_logits(s[kBlock], key), ...);
        (softmax[kBlock].template weigh<kDType>(s[kBlock], p[kBlock], o[kBlock]), ...);
      }
      const auto& v = ring.take();
      ring.load(true, next, key + kAhead < item.key_end);
      next = locate(key + kAhead + kKeys);
      if (has_rows) add_pv<kDType>(o, p, v);
    }
    if (has_rows) (softmax[kBlock].template store<kDType>(o[kBlock]), ...);
  }
};

template <typename Kernel>
__global__ __launch_bounds__(kWarps* kWarpSize,
                             kBlocksPerMultiprocessor) void attend_kernel(const __grid_constant__ Run run) {
  extern __shared__ __align__(1024) std::byte memory[];
  const uint32_t address = unhoisted(shared_address(memory));  // Or else each use works it out again.
  auto& shared = *static_cast<typename Kernel::SharedStorage*>(__cvta_shared_to_generic(address));
  for_each_task(run, [&](const Task& task) { Kernel::run_task(run, task, shared); });
}

template <DType kDType, int kQkDim, int kVDim, Features kFeatures>
std::string_view launch_variant(const Run& run, const Queue& queue) {
  using Kernel = Attention<kDType, kQkDim, kVDim, kFeatures>;
  constexpr int kSharedBytes = Kernel::kShape.shared_bytes();
  launch<attend_kernel<Kernel>, kSharedBytes>(
      queue, {dim3(run.blocks(queue.card)), kWarps * kWarpSize, kSharedBytes}, run);
  static const std::string_view name =
      variant_name(kDType, kQkDim, kVDim, kFeatures == kPlain ? "plain" : "all");
  return name;
}

template <DType kDType, int kQkDim, int kVDim>
std::string_view attend(const Run& run, const Queue& queue) {
  return includes(kPlain, features_of(run.arguments))
             ? launch_variant<kDType, kQkDim, kVDim, kPlain>(run, queue)
             : launch_variant<kDType, kQkDim, kVDim, Features::all>(run, queue);
}

}  // namespace cascadekv::cuda::ampere
