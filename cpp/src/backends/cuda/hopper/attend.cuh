// Attention for sm_90a: one persistent block on each multiprocessor draws tasks from the schedule, so that
// prefix tiles bound by arithmetic and suffix tiles bound by memory run side by side in one launch.
#pragma once

#include "backends/cuda/hopper/consumer.cuh"
#include "backends/cuda/hopper/dispatcher.cuh"
#include "backends/cuda/hopper/page_loader.cuh"
#include "backends/cuda/hopper/query_loader.cuh"

namespace cascadekv::cuda::hopper {

inline constexpr int kThreads = (1 + kConsumerGroups) * kGroupThreads;
inline constexpr int kProducerRegisters = 56;
inline constexpr int kConsumerRegisters = 224;

template <DType kDType, int kDim, bool kMayEdit>
__global__ __launch_bounds__(kThreads, 1) void attend_kernel(const __grid_constant__ Run run,
                                                             const __grid_constant__ PageMaps maps) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();

  if (warp < kGroupWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (warp == 0) {
      if (threadIdx.x == 0) dispatch_tasks(run, maps.box_rows, shared);
    } else if (warp == 1) {
      load_queries(run, shared);
    } else {
      PageLoader<kDim>(run, maps, shared, warp == 2).run_tasks();
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    Consumer<kDType, kDim, kMayEdit>(run, shared, warp / kGroupWarps - 1).run_tasks();
  }
}

template <DType kDType, int kDim>
void attend(const Run& run, const Queue& queue) {
  constexpr int kShared = sizeof(Shared<kDim>);
  const Geometry geometry{grid_of(std::min(run.schedule.tasks, queue.card.multiprocessors)), kThreads,
                          kShared};
  const PageMaps maps = map_pages(run.arguments.cache);
  if (edits_scores(run.arguments)) {
    launch<attend_kernel<kDType, kDim, true>, kShared>(queue, geometry, run, maps);
  } else {
    launch<attend_kernel<kDType, kDim, false>, kShared>(queue, geometry, run, maps);
  }
}

}  // namespace cascadekv::cuda::hopper
