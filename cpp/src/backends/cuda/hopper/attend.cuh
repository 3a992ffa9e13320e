// Attention for sm_90a: persistent and warp-specialized. One block on each SM draws tasks from the schedule,
// so that compute-bound prefix tiles and memory-bound suffix tiles run side by side in one launch.
// docs/architecture.md draws the pipeline.
//
// A launch preloads only the first 64 KB of a kernel's code, and the rest waits on memory when it first runs.
// That is why loops here stay rolled wherever they can, and why each variant has only the features it needs.
#pragma once

#include "backends/cuda/hopper/consumer.cuh"
#include "backends/cuda/hopper/gather_producer.cuh"
#include "backends/cuda/hopper/query_producer.cuh"
#include "backends/cuda/hopper/scheduler.cuh"
#include "backends/cuda/hopper/tma_producer.cuh"

namespace cascadekv::cuda::hopper {

/// The roles in warpgroup 0. The last two are idle if another warpgroup gathers K and V.
enum ProducerWarp : std::uint8_t { kSchedulerWarp, kQWarp, kKWarp, kVWarp };

template <int kRegisters>
__device__ __forceinline__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <typename Traits>
__global__ __maxnreg__(Traits::kRegistersAtLaunch) void attend_kernel(
    const __grid_constant__ Run run, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Traits>*>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();

  const int warpgroup = warp / kWarpgroupWarps;
  if (warpgroup >= 1 && warpgroup <= kConsumers) {
    grow_registers_to<Traits::kConsumerRegisters>();
    Consumer<Traits>(run, shared, warpgroup - 1).run_tasks();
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

/// Launches the first variant, from kIndex on, that serves the run.
template <DType kDType, int kQkDim, int kVDim, std::size_t kIndex = 0>
std::string_view launch_variant(KvPath path, Features features, const Run& run, const TensorMaps& maps,
                                const Queue& queue) {
  constexpr Variant kVariant = kVariants[kIndex];
  if constexpr (kIndex + 1 < kVariants.size()) {
    if (path != kVariant.path || !includes(kVariant.features, features)) {
      return launch_variant<kDType, kQkDim, kVDim, kIndex + 1>(path, features, run, maps, queue);
    }
  }
  using Traits = KernelTraits<kDType, kQkDim, kVDim, kVariant.path, kVariant.features>;
  constexpr int kSharedBytes = sizeof(SharedStorage<Traits>);
  const Geometry geometry{grid_of(std::min(run.schedule.tasks, queue.card.multiprocessors)),
                          Traits::kWarpgroups * kWarpgroupThreads, kSharedBytes};
  launch<attend_kernel<Traits>, kSharedBytes>(queue, geometry, run, maps);
  static const std::string_view name = variant_name(kDType, kQkDim, kVDim, kVariant.name);
  return name;
}

template <DType kDType, int kQkDim, int kVDim>
std::string_view attend(const Run& run, const Queue& queue) {
  const CacheView& cache = run.arguments.cache;
  const bool has_long_items = run.max_item_keys > span_keys(kDType);
  const Features features = features_of(run.arguments) | (has_long_items ? Features::carry : Features::none);
  if (cache.dtype == DType::float8_e4m3fn) {
    return launch_variant<kDType, kQkDim, kVDim>(KvPath::float8, features, run, {}, queue);
  }
  const TensorMaps maps = tensor_maps_of(cache, run.has_one_page_items);
  return launch_variant<kDType, kQkDim, kVDim>(maps.box_rows == 0 ? KvPath::gather : KvPath::tma, features,
                                               run, maps, queue);
}

}  // namespace cascadekv::cuda::hopper
