// The warp that gathers the queries of each task.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/block.cuh"

namespace cascadekv::cuda::hopper {

/// A consumer warp with no live row gets no queries. What it makes of the stale ones is never stored.
template <int kDim>
__device__ __forceinline__ void load_queries(const Run& run, Shared<kDim>& shared) {
  const int lane = threadIdx.x % kWarpSize;
  Cursor<1> cursors[kConsumerGroups];
  shared.for_each_assignment([&](const Assignment& assignment) {
    const int rows = assignment.task.rows();
    const char* sources[kTileRows / kWarpSize] = {};
#pragma unroll
    for (int part = 0; part < kTileRows / kWarpSize; ++part) {
      if (part * kWarpSize >= rows) break;
      const Row row = row_of(run.schedule, assignment.task, part * kWarpSize + lane);
      sources[part] = static_cast<const char*>(query_source(run.arguments.q, row));
    }
#pragma unroll
    for (const char* source : sources) {
      if (source == nullptr) continue;
      for (int channel = 0; channel < run.partials.dim; channel += 64) prefetch_line(source + 2 * channel);
    }
    wait_for_earlier_kernels();
#pragma unroll
    for (int group = 0; group < kConsumerGroups; ++group) {
      if (!assignment.includes(group)) continue;
      const int first_row = assignment.first_row(group);
      shared.query_rings[group].wait_until_free(cursors[group]);
#pragma unroll
      for (int row = 0; row < kGroupRows; row += kGranule) {
        if (first_row + row >= rows) break;
        const char* source =
            first_row == 0 ? sources[row / kWarpSize] : sources[(kGroupRows + row) / kWarpSize];
        shared.queries[group].template gather<kGranule>(row, source, run.partials.dim, row % kWarpSize);
      }
      shared.query_rings[group].filled[0].arrive_after_gathers();
      cursors[group].advance();
    }
  });
}

}  // namespace cascadekv::cuda::hopper
