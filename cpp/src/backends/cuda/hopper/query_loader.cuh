// The warp that gathers the queries of each task.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/block.cuh"

namespace cascadekv::cuda::hopper {

/// A consumer warp with no live row gets no queries. What it makes of the stale ones is never stored.
template <int kDim>
__device__ __forceinline__ void load_queries(const Run& run, Shared<kDim>& shared) {
  const int lane = threadIdx.x % kWarpSize;
  uint32_t laps = 0;  // A bit for each group's ring.
  shared.for_each_assignment([&](const Assignment& assignment) {
    const int rows = assignment.task.rows();
    const auto source_of = [&](int first_row) {
      return query_source(run.arguments.q, row_of(run.schedule, assignment.task, first_row + lane));
    };
    // Each pass looks up the rows of the next. The loop stays rolled, since a lone warp waits on its code.
    const void* next = source_of(0);
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int first_row = 0; first_row < rows; first_row += kWarpSize) {
      const void* source = next;
      next = source_of(first_row + kWarpSize);
      const int group =
          assignment.groups == Assignment::kBoth ? first_row / kGroupRows : assignment.groups / 2;
      RingBarriers<1>& ring = shared.query_rings[group];
      const int row = first_row % kGroupRows;
      if (row == 0) {
        ring.wait_until_free({0, laps >> group & 1});
        laps ^= 1 << group;
      }
      shared.queries[group].template gather<kGranule>(row, source, run.partials.dim);
      if (first_row + kGranule < rows) {
        shared.queries[group].template gather<kGranule>(row + kGranule, source, run.partials.dim, kGranule);
      }
      if (row + kWarpSize == kGroupRows || first_row + kWarpSize >= rows)
        ring.filled[0].arrive_after_gathers();
    }
  });
}

}  // namespace cascadekv::cuda::hopper
