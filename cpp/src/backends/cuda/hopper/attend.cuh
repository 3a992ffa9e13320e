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

namespace cascadekv::cuda::hopper {

/// The roles in warpgroup 0. The last two are idle if another warpgroup gathers K and V.
enum ProducerWarp : std::uint8_t { kSchedulerWarp, kQWarp, kKWarp, kVWarp };

template <typename Traits>
__global__ __maxnreg__(Traits::kRegistersAtLaunch) void attend_kernel(
    const __grid_constant__ Run run, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Traits>*>(memory);
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();

  const int warpgroup = warp / kWarpgroupWarps;
  if (warpgroup >= 1 && warpgroup <= kConsumers) {
    grow_registers_to<Traits::kConsumerRegisters>();
    using Role = std::conditional_t<Traits::kIsWide, WideConsumer<Traits>, Consumer<Traits>>;
    Role(run, shared, warpgroup - 1).run_tasks();
  } else if (!Traits::kGathers || warpgroup == 0) {
    shrink_registers_to<Traits::kProducerRegisters>();
    if (warp == kSchedulerWarp) {
      if (threadIdx.x == 0) schedule_tasks(run, shared);
    } else if (warp == kQWarp) {
      produce_queries(run, shared);
    } else if constexpr (!Traits::kGathers) {
      TmaProducer<Traits>(run, maps, shared, warp == kKWarp).run_tasks();
    }
  } else if constexpr (Traits::kGathers) {
    shrink_registers_to<Traits::kGatherRegisters>();
    GatherProducer<Traits>(run, shared, warp % kWarpgroupWarps).run_tasks();
  }
  wait_for_copies();
}

template <typename Traits, std::size_t kVariant>
std::string_view launch_kernel_of(const Run& run, const TensorMaps& maps, const Queue& queue) {
  constexpr int kSharedBytes = sizeof(SharedStorage<Traits>);
  static_assert(kSharedBytes <= kMaxSharedBytes);
  const Geometry geometry{grid_of(std::min(run.schedule.tasks, queue.card.multiprocessors)),
                          Traits::kWarpgroups * kWarpgroupThreads, kSharedBytes};
  launch<attend_kernel<Traits>, kSharedBytes>(queue, geometry, run, maps);
  static const std::string_view name =
      variant_name(Traits::kDType, Traits::kQkDim, Traits::kVDim,
                   std::string(Traits::kIsLatent ? "latent+" : "").append(kVariants[kVariant].name));
  return name;
}

/// Launches the first variant, from kIndex on, that the tile shape has and that serves the run.
template <DType kDType, int kQkDim, int kVDim, bool kIsLatent, std::size_t kIndex = 0>
std::string_view launch_variant(KvPath path, Features features, const Run& run, const TensorMaps& maps,
                                const Queue& queue) {
  constexpr Variant kVariant = kVariants[kIndex];
  if constexpr (kVariant.is_basic || kQkDim == kVDim) {
    if (path == kVariant.path && includes(kVariant.features, features)) {
      using Traits = KernelTraits<kDType, kQkDim, kVDim, kIsLatent, kVariant.path, kVariant.features>;
      return launch_kernel_of<Traits, kIndex>(run, maps, queue);
    }
  }
  if constexpr (kIndex + 1 < kVariants.size()) {
    return launch_variant<kDType, kQkDim, kVDim, kIsLatent, kIndex + 1>(path, features, run, maps, queue);
  }
  throw std::logic_error("no Hopper kernel serves the run");
}

template <DType kDType, int kQkDim, int kVDim>
std::string_view attend(const Run& run, const Queue& queue) {
  const CacheView& cache = run.arguments.cache;
  const bool has_long_items = run.max_item_keys > span_keys(kDType);
  const Features features = features_of(run.arguments) | (has_long_items ? Features::carry : Features::none);
  const bool is_float8 = cache.dtype == DType::float8_e4m3fn;
  const TensorMaps maps = is_float8 ? TensorMaps{} : tensor_maps_of(cache, run.has_one_page_items);
  const KvPath path = is_float8 ? KvPath::float8 : maps.box_rows == 0 ? KvPath::gather : KvPath::tma;
  if constexpr (kTileShapes[shape_index(kTileShapes, kQkDim, kVDim)].is_wide()) {
    if (cache.is_latent())
      return launch_variant<kDType, kQkDim, kVDim, true>(path, features, run, maps, queue);
  }
  return launch_variant<kDType, kQkDim, kVDim, false>(path, features, run, maps, queue);
}

}  // namespace cascadekv::cuda::hopper
