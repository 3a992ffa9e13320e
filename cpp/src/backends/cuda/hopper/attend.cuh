// Attention for sm_90a: one persistent block on each multiprocessor draws tasks from the schedule, so that
// prefix tiles bound by arithmetic and suffix tiles bound by memory run side by side in one launch.
//
// A launch preloads only the first 64 KB of a kernel's code, and the rest waits on memory when it first runs.
// That is why loops here stay rolled wherever they can.
#pragma once

#include "backends/cuda/hopper/consumer.cuh"
#include "backends/cuda/hopper/dispatcher.cuh"
#include "backends/cuda/hopper/page_loader.cuh"
#include "backends/cuda/hopper/query_loader.cuh"
#include "backends/cuda/hopper/row_loader.cuh"

namespace cascadekv::cuda::hopper {

/// Warpgroup 0 dispatches and loads, the next two consume, and a feed that gathers has a fourth.
template <int kDim, Feed kFeed>
struct Crew {
  static constexpr bool kGathers = kFeed != Feed::boxes;
  static constexpr int kGroups = 1 + kConsumerGroups + kGathers;
  /// Three lean warpgroups leave a multiprocessor enough registers for a block of the merge.
  static constexpr bool kIsLean = kGathers || kDim < 256;
  static constexpr int kConsumerRegisters = kIsLean ? 208 : 224;
  static constexpr int kProducerRegisters = kIsLean ? 40 : 56;
  static constexpr int kGathererRegisters = kGathers ? 56 : 0;
  static constexpr int kRegistersAtLaunch =
      (kProducerRegisters + kConsumerGroups * kConsumerRegisters + kGathererRegisters) / kGroups;
  static_assert(kRegistersAtLaunch % 8 == 0);
};

template <DType kDType, int kDim, Feed kFeed, bool kMayEdit>
__global__ __maxnreg__((Crew<kDim, kFeed>::kRegistersAtLaunch)) void attend_kernel(
    const __grid_constant__ Run run, const __grid_constant__ PageMaps maps) {
  using Memory = Shared<kDim, kFeed>;
  using Roles = Crew<kDim, kFeed>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Memory*>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();

  const int group = warp / kGroupWarps;
  if (group >= 1 && group <= kConsumerGroups) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Roles::kConsumerRegisters));
    Consumer<kDType, Memory, kMayEdit>(run, shared, group - 1).run_tasks();
  } else if (!Roles::kGathers || group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Roles::kProducerRegisters));
    if (warp == 0) {
      if (threadIdx.x == 0) dispatch_tasks(run, shared);
    } else if (warp == 1) {
      load_queries(run, shared);
    } else if constexpr (!Roles::kGathers) {
      PageLoader(run, maps, shared, warp == 2).run_tasks();
    }
  } else if constexpr (Roles::kGathers) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Roles::kGathererRegisters));
    RowLoader<kDType, Memory>(run, shared, warp % kGroupWarps).run_tasks();
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <DType kDType, int kDim, Feed kFeed, bool kMayEdit>
void launch_with(const Run& run, const PageMaps& maps, const Queue& queue) {
  constexpr int kShared = sizeof(Shared<kDim, kFeed>);
  const Geometry geometry{grid_of(std::min(run.schedule.tasks, queue.card.multiprocessors)),
                          Crew<kDim, kFeed>::kGroups * kGroupThreads, kShared};
  launch<attend_kernel<kDType, kDim, kFeed, kMayEdit>, kShared>(queue, geometry, run, maps);
}

template <DType kDType, int kDim>
std::string_view attend(const Run& run, const Queue& queue) {
  const AttendArguments& arguments = run.arguments;
  if (arguments.cache.dtype == DType::float8_e4m3fn) {
    launch_with<kDType, kDim, Feed::float8, true>(run, {}, queue);
    return "float8";
  }
  const PageMaps maps = map_pages(arguments.cache, run.has_one_page_items);
  if (maps.box_rows == 0) {
    launch_with<kDType, kDim, Feed::rows, true>(run, maps, queue);
    return "gather";
  }
  if (edits_scores(arguments, arguments.scale)) {
    launch_with<kDType, kDim, Feed::boxes, true>(run, maps, queue);
    return "tma+softcap+mask";
  }
  launch_with<kDType, kDim, Feed::boxes, false>(run, maps, queue);
  return "tma";
}

}  // namespace cascadekv::cuda::hopper
