// What the planner knows of a back end. Times are in nanoseconds.
#pragma once

#include <algorithm>
#include <vector>

#include "contract/common.h"

namespace cascadekv {

/// What one worker spends on a tile of up to `rows` rows for one head slice, memory being no limit.
struct TileClass {
  int32_t rows;
  double per_key;
  double per_task;
  bool spans_heads = false;  ///< One worker runs all the head slices of such an item.
};

struct MachineModel {
  std::vector<TileClass> tiles;  ///< By rising `rows`.
  int32_t workers = 1;
  /// A kernel takes `key_step` keys at a time, from an item's key_begin rounded down to `key_alignment`.
  int32_t key_step = 1;
  int32_t key_alignment = 1;
  double bytes_per_ns = 1;          ///< Memory bandwidth, of all workers together.
  double partial_bytes_per_ns = 1;  ///< How fast they write partial states and merge them.
  double reread_cost =
      0.25;                ///< What a token found in a cache takes of the bandwidth, beside one from memory.
  double merge_start = 0;  ///< The fixed cost of having anything to merge.
  int32_t small_merge_rows = 0;  ///< A merge of no more rows has this fixed cost instead:
  double small_merge_start = 0;
  double unevenness = 0;   ///< By what fraction one worker may be slower than the rest.
  double top_speedup = 1;  ///< How many even shares of the bandwidth a worker takes once others are idle.
  int32_t pieces_per_worker = 4;  ///< The finest cut of one worker's share that is worth trying.
  /// The most keys that a kernel can accumulate within the accuracy bound. No work item has more.
  int32_t max_item_keys = kMaxCount;

  [[nodiscard]] int32_t widest_tile() const { return tiles.back().rows; }
  [[nodiscard]] const TileClass& tile_for(int32_t rows) const {
    return *std::ranges::lower_bound(tiles, rows, {}, &TileClass::rows);
  }
};

}  // namespace cascadekv
