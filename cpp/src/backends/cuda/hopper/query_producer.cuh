// The producer warp for Q, which gathers the rows of each task by cp.async.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/shared_storage.cuh"

namespace cascadekv::cuda::hopper {

/// Rows past the task stay stale. What consumers make of them is never stored.
template <typename Shared>
__device__ __forceinline__ void produce_queries(const Run& run, Shared& shared) {
  const int lane = threadIdx.x % kWarpSize;
  const int qk_dim = run.arguments.cache.qk_dim;
  uint32_t phases = 0;  // A bit for each consumer's pipeline.
  shared.for_each_assignment([&](const Assignment& assignment) {
    const int spacing = assignment.is_thin() ? 2 : 1;  // A thin task fills every other 8 rows of the tile.
    const int packed_rows = assignment.is_thin() ? kPackedRows / 2 : kPackedRows;  // Without those gaps.
    const int rows = assignment.is_packed() ? assignment.packed_heads * packed_rows : assignment.task.rows();
    // All rows are looked up first, since a lookup would queue behind the copies. `sources` shifts,
    // since registers cannot be indexed.
    const void* sources[kTileRows / kWarpSize];
#pragma unroll 1
    for (int first_row = (rows - 1) & -kWarpSize; first_row >= 0; first_row -= kWarpSize) {
#pragma unroll
      for (int pass = std::size(sources) - 1; pass > 0; --pass) sources[pass] = sources[pass - 1];
      const int head = assignment.is_packed() ? (first_row + lane) * spacing / kPackedRows : 0;
      const Row row = row_of(run.schedule, assignment.task_of(head), first_row + lane - head * packed_rows);
      sources[0] = q_source(run.arguments.q, row);
    }
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int first_row = 0; first_row < rows; first_row += kWarpSize) {
      const int consumer =
          assignment.consumers == Assignment::kBoth ? first_row / kConsumerRows : assignment.consumers / 2;
      Pipeline<1>& pipeline = shared.q_pipelines[consumer];
      const int row = first_row % kConsumerRows;
      if (row == 0) {
        pipeline.wait_until_empty({0, phases >> consumer & 1});
        phases ^= 1 << consumer;
      }
      auto& tile = shared.q[Shared::kIsWide ? 0 : consumer];
#pragma unroll 1
      for (int first = 0; first < min(kWarpSize, rows - first_row); first += 8) {
        tile.template gather<8>(row + spacing * first, sources[0], qk_dim, first);
      }
      if (row + kWarpSize == kConsumerRows || first_row + kWarpSize >= rows) {
        pipeline.full[0].arrive_after_copies();
      }
#pragma unroll
      for (int pass = 1; pass < std::size(sources); ++pass) sources[pass - 1] = sources[pass];
    }
  });
}

}  // namespace cascadekv::cuda::hopper
