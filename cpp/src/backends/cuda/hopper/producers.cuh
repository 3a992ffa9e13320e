// The four producer warps: one takes tasks from the queue, and one each loads their queries, keys and values.
#pragma once

#include "backends/cuda/device/launch.cuh"
#include "backends/cuda/hopper/block.cuh"
#include "backends/cuda/hopper/page_maps.h"

namespace cascadekv::cuda::hopper {

/// One thread. It takes a task only when the key loader is about to run dry, so that the queue stays a fair
/// balance. Narrow tasks go to the two warpgroups in turn, and so overlap each other's ends.
template <int kDim>
__device__ __forceinline__ void dispatch_tasks(const Run& run, int box_rows, Shared<kDim>& shared) {
  const unsigned tasks = run.schedule.tasks;
  const int page_size = run.schedule.page_size;
  Cursor<Shared<kDim>::kAssignments> at;
  int next_narrow = 1;
  unsigned index = blockIdx.x;
  for (uint32_t parity = 0; index < tasks; parity ^= 1, at.advance()) {
    const Task task = run.schedule.task(index);
    const bool is_wide = task.rows() > kGroupRows;
    const bool has_whole_boxes =
        box_rows > 0 && ((page_size & (box_rows - 1)) == 0 || task.item.key_end <= page_size);
    shared.assignments[at.slot] =
        Assignment{task, is_wide ? Assignment::kBoth : next_narrow, has_whole_boxes};
    shared.assigned[at.slot].arrive();
    if (!is_wide) next_narrow ^= Assignment::kBoth;

    shared.wants_task.wait(parity);
    wait_for_earlier_kernels();
    // Every task draws one ticket, so the counter wraps to 0 just as the launch ends.
    index = tasks == gridDim.x ? tasks : gridDim.x + atomicInc(run.tickets, tasks - 1);
  }
  shared.assignments[at.slot].groups = Assignment::kNobody;
  shared.assigned[at.slot].arrive();
}

template <int kDim>
__device__ __forceinline__ void load_queries(const Run& run, Shared<kDim>& shared) {
  const int lane = threadIdx.x % kWarpSize;
  Cursor<1> cursors[kConsumerGroups];
  shared.for_each_assignment([&](const Assignment& assignment) {
    const void* sources[kConsumerGroups][2];
#pragma unroll
    for (int part = 0; part < 2 * kConsumerGroups; ++part) {
      if (!assignment.includes(part / 2)) continue;
      const int row = assignment.first_row(part / 2) + part % 2 * kWarpSize + lane;
      sources[part / 2][part % 2] = query_source(run.arguments.q, row_of(run.schedule, assignment.task, row));
    }
    wait_for_earlier_kernels();
#pragma unroll
    for (int group = 0; group < kConsumerGroups; ++group) {
      if (!assignment.includes(group)) continue;
      shared.query_rings[group].wait_until_free(cursors[group]);
      shared.queries[group].template gather<kWarpSize>(0, sources[group][0], run.partials.dim);
      shared.queries[group].template gather<kWarpSize>(kWarpSize, sources[group][1], run.partials.dim);
      shared.query_rings[group].filled[0].arrive_after_gathers();
      cursors[group].advance();
    }
  });
}

__device__ __forceinline__ void copy_box(uint32_t target, const CUtensorMap& map, int channel, Place place,
                                         int kv_head, const Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, "
      "%5}], [%6];" ::"r"(target),
      "l"(&map), "r"(channel), "r"(place.slot), "r"(kv_head), "r"(place.page), "r"(landed.address())
      : "memory");
}

/// Loads the keys or the values.
template <int kDim>
__device__ __forceinline__ void load_pages(const Run& run, const PageMaps& maps, Shared<kDim>& shared,
                                           bool is_keys) {
  using Tile = typename Shared<kDim>::KeyTile;
  constexpr int kKeys = Shared<kDim>::kKeys;
  const PagesView& pages = is_keys ? run.arguments.cache.k : run.arguments.cache.v;
  const CUtensorMap& map = is_keys ? maps.k : maps.v;
  auto& ring = is_keys ? shared.key_ring : shared.value_ring;
  Tile* tiles = is_keys ? shared.keys : shared.values;

  const int lane = threadIdx.x % kWarpSize;
  const int box_panel = lane % Tile::kPanels;
  const int box_row = lane / Tile::kPanels * maps.box_rows;
  const bool has_box = box_row < kKeys;
  if (maps.box_rows > 0 && lane == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");

  typename Shared<kDim>::Stage stage;
  shared.for_each_assignment([&](const Assignment& assignment) {
    const WorkItem& item = assignment.task.item;
    const int kv_head = assignment.task.slice.kv_head;
    const int reorder_at = max(assignment.first_key(), item.key_end - 2 * kKeys);
    for (int first_key = assignment.first_key(); first_key < item.key_end;
         first_key += kKeys, stage.advance()) {
      if (is_keys && first_key >= reorder_at && first_key < reorder_at + kKeys)
        shared.wants_task.arrive_as_warp();
      Tile& tile = tiles[stage.slot];
      Barrier& filled = ring.filled[stage.slot];

      if (assignment.is_boxed(first_key, kKeys)) {
        const Place place = place_of(run.schedule, item, first_key + (has_box ? box_row : 0));
        wait_for_earlier_kernels();
        ring.wait_until_free(stage);
        filled.arrive_expecting(Tile::kBytes / kWarpSize);
        if (has_box) {
          copy_box(tile.address(box_row, 8 * box_panel), map, box_panel * Tile::kPanelChannels, place,
                   kv_head, filled);
        }
        continue;
      }
      Place places[kKeys / kWarpSize];
#pragma unroll
      for (int part = 0; part < kKeys / kWarpSize; ++part) {
        places[part] = place_of(run.schedule, item, first_key + part * kWarpSize + lane);
      }
      wait_for_earlier_kernels();
      ring.wait_until_free(stage);
#pragma unroll
      for (int part = 0; part < kKeys / kWarpSize; ++part) {
        tile.template gather<kWarpSize>(part * kWarpSize, key_source(pages, places[part], kv_head),
                                        run.partials.dim);
      }
      filled.arrive_after_gathers();
    }
  });
}

}  // namespace cascadekv::cuda::hopper
