// The warp that gathers the queries of each task.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/block.cuh"

namespace cascadekv::cuda::hopper {

/// Rows past the task stay stale. What consumers make of them is never stored.
template <typename Shared>
__device__ __forceinline__ void load_queries(const Run& run, Shared& shared) {
  const int lane = threadIdx.x % kWarpSize;
  uint32_t laps = 0;  // A bit for each group's ring.
  shared.for_each_assignment([&](const Assignment& assignment) {
    const int rows = assignment.task.rows();
    const int spacing = assignment.is_thin() ? 2 : 1;  // Of groups of 8 rows in the tile.
    // All rows are looked up first, since a lookup would queue behind the copies. `sources` shifts,
    // since registers cannot be indexed.
    const void* sources[kTileRows / kWarpSize];
#pragma unroll 1
    for (int first_row = (rows - 1) & -kWarpSize; first_row >= 0; first_row -= kWarpSize) {
#pragma unroll
      for (int pass = std::size(sources) - 1; pass > 0; --pass) sources[pass] = sources[pass - 1];
      sources[0] = query_source(run.arguments.q, row_of(run.schedule, assignment.task, first_row + lane));
    }
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int first_row = 0; first_row < rows; first_row += kWarpSize) {
      const int group =
          assignment.groups == Assignment::kBoth ? first_row / kGroupRows : assignment.groups / 2;
      RingBarriers<1>& ring = shared.query_rings[group];
      const int row = first_row % kGroupRows;
      if (row == 0) {
        ring.wait_until_free({0, laps >> group & 1});
        laps ^= 1 << group;
      }
      auto& tile = shared.queries[group];
      if (first_row + kWarpSize <= rows && spacing == 1) {
        tile.template gather<kWarpSize>(row, sources[0], run.partials.dim);
      } else {
#pragma unroll 1
        for (int first = 0; first_row + first < rows; first += 8) {
          tile.template gather<8>(row + spacing * first, sources[0], run.partials.dim, first);
        }
      }
      if (row + kWarpSize == kGroupRows || first_row + kWarpSize >= rows)
        ring.filled[0].arrive_after_gathers();
#pragma unroll
      for (int pass = 1; pass < std::size(sources); ++pass) sources[pass - 1] = sources[pass];
    }
  });
}

}  // namespace cascadekv::cuda::hopper
