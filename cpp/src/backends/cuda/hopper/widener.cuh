// The helper warpgroup that widens the float8 tiles which TMA has loaded.
#pragma once

#include "backends/cuda/hopper/shared_storage.cuh"

namespace cascadekv::cuda::hopper {

/// One warp, which takes a quarter of each step's keys. Stale rows are widened too, and stay unused.
template <typename Traits>
__device__ __forceinline__ void widen_steps(SharedStorage<Traits>& shared, int warp) {
  PipelineState<Traits::kStagedSteps> from;
  PipelineState<Traits::kStages> to;
  shared.for_each_step(false, [&](const Assignment& /*assignment*/, int /*first_key*/) {
#pragma unroll
    for (const bool is_k : {true, false}) {
      auto& staging = shared.staging_pipelines[is_k ? 0 : 1];
      auto read = from;  // K and V's pipelines move in step.
      staging.wait_until_full(read);
      shared.pipeline_of(is_k).wait_until_empty(to);
      shared.widen(is_k, read.stage, to.stage, warp);
      staging.release_after_loads(read);
      shared.publish_widened(is_k, to.stage);
    }
    from.advance();
    to.advance();
  });
}

}  // namespace cascadekv::cuda::hopper
