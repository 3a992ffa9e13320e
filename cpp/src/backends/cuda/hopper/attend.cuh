// Attention for sm_90a: persistent and warp-specialized. One block on each SM draws tasks from the schedule,
// so that compute-bound prefix tiles and memory-bound suffix tiles run side by side in one launch.
// docs/architecture.md draws the pipeline.
//
// A launch preloads only the first 64 KB of a kernel's code, and the rest waits on memory when it first runs.
// That is why loops here stay rolled wherever they can, and why each variant has only the features it needs.
#pragma once

#include <stdexcept>
#include <string>

#include "backends/cuda/hopper/consumer.cuh"
#include "backends/cuda/hopper/gather_producer.cuh"
#include "backends/cuda/hopper/query_producer.cuh"
#include "backends/cuda/hopper/scheduler.cuh"
#include "backends/cuda/hopper/tma_producer.cuh"
#include "backends/cuda/hopper/wide_consumer.cuh"
#include "backends/cuda/hopper/widener.cuh"

namespace cascadekv::cuda::hopper {

/// The roles in warpgroup 0. The last two are idle if another warpgroup gathers K and V.
enum ProducerWarp : std::uint8_t { kSchedulerWarp, kQWarp, kKWarp, kVWarp };

/// Reads every line of the launch's arguments at once. Otherwise each would miss the constant cache in turn,
/// on the way to the first task. `result` only keeps the loads alive.
__device__ __forceinline__ void touch_arguments(const Run& run, int& result) {
  constexpr unsigned kLineWords = 16;
  constexpr unsigned kLastWord = sizeof(Run) / sizeof(int) - 1;
  const unsigned lane = threadIdx.x % kWarpSize;
  const int word = reinterpret_cast<const int*>(&run)[min(lane * kLineWords, kLastWord)];
  const int any = __any_sync(kAllLanes, word);
  if (lane == 0) result = any;
}

template <typename Traits>
__global__ __maxnreg__(Traits::kRegistersAtLaunch) void attend_kernel(
    const __grid_constant__ Run run, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Traits>*>(memory);
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.init_barriers();
  if (warp == kQWarp) touch_arguments(run, shared.touched);
  __syncthreads();

  const int warpgroup = warp / kWarpgroupWarps;
  if (warpgroup >= 1 && warpgroup <= kConsumers) {
    grow_registers_to<Traits::kConsumerRegisters>();
    using Role = std::conditional_t<Traits::kIsWide, WideConsumer<Traits>, Consumer<Traits>>;
    Role(run, shared, warpgroup - 1).run_tasks();
  } else if (!Traits::kHasHelper || warpgroup == 0) {
    shrink_registers_to<Traits::kProducerRegisters>();
    if (warp == kSchedulerWarp) {
      if (threadIdx.x == 0) schedule_tasks(run, shared);
    } else if (warp == kQWarp) {
      produce_queries(run, shared);
    } else if constexpr (!Traits::kGathers) {
      TmaProducer<Traits>(run, maps, shared, warp == kKWarp).run_tasks();
    }
  } else if constexpr (Traits::kHasHelper) {
    shrink_registers_to<Traits::kHelperRegisters>();
    if constexpr (Traits::kGathers) {
      GatherProducer<Traits>(run, shared, warp % kWarpgroupWarps).run_tasks();
    } else {
      widen_steps(shared, warp % kWarpgroupWarps);
    }
  }
  wait_for_copies();
}

template <typename Traits>
std::string_view launch_kernel_of(const Run& run, const TensorMaps& maps, const Queue& queue) {
  constexpr int kSharedBytes = sizeof(SharedStorage<Traits>);
  static_assert(kSharedBytes <= kMaxSharedBytes);
  const Geometry geometry{grid_of(std::min(run.schedule.tasks, queue.card.multiprocessors)),
                          Traits::kWarpgroups * kWarpgroupThreads, kSharedBytes};
  launch<attend_kernel<Traits>, kSharedBytes>(queue, geometry, run, maps);
  static const std::string_view name =
      variant_name(Traits::kDType, Traits::kQkDim, Traits::kVDim,
                   std::string(Traits::kIsLatent ? "latent+" : "").append(Traits::kVariant.name));
  return name;
}

/// Launches the first variant, from kIndex on, that the tile shape has and that serves the run.
template <DType kDType, int kQkDim, int kVDim, bool kIsLatent, std::size_t kIndex = 0>
std::string_view launch_variant(Features features, const Run& run, const TensorMaps& maps,
                                const Queue& queue) {
  constexpr Variant kVariant = kVariants[kIndex];
  if constexpr (kVariant.is_basic || kQkDim == kVDim) {
    const bool can_load = kVariant.is_float8 == (run.arguments.cache.dtype == DType::float8_e4m3fn) &&
                          (kVariant.path == KvPath::gather || maps.box_rows != 0);
    if (can_load && includes(kVariant.features, features)) {
      return launch_kernel_of<KernelTraits<kDType, kQkDim, kVDim, kIsLatent, kIndex>>(run, maps, queue);
    }
  }
  if constexpr (kIndex + 1 < kVariants.size()) {
    return launch_variant<kDType, kQkDim, kVDim, kIsLatent, kIndex + 1>(features, run, maps, queue);
  }
  throw std::logic_error("no Hopper kernel serves the run");
}

template <DType kDType, int kQkDim, int kVDim>
std::string_view attend(const Run& run, const Queue& queue) {
  const CacheView& cache = run.arguments.cache;
  const bool has_long_items = run.max_item_keys > span_keys(kDType);
  const Features features = features_of(run.arguments) | (has_long_items ? Features::carry : Features::none);
  const TensorMaps maps = tensor_maps_of(cache, run.has_one_page_items);
  if constexpr (kTileShapes[shape_index(kTileShapes, kQkDim, kVDim)].is_wide()) {
    if (cache.is_latent()) return launch_variant<kDType, kQkDim, kVDim, true>(features, run, maps, queue);
  }
  return launch_variant<kDType, kQkDim, kVDim, false>(features, run, maps, queue);
}

}  // namespace cascadekv::cuda::hopper
