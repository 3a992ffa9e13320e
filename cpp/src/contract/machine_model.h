// The cost model that a back end gives the planner. Times are in nanoseconds.
#pragma once

#include <algorithm>
#include <vector>

#include "contract/common.h"

namespace cascadekv {

/// The compute time of one worker for a tile of up to `rows` rows and one head slice, without memory stalls.
struct TileClass {
  int32_t rows;
  double per_key;
  double per_task;           ///< The fixed part: loading the queries and storing the result.
  bool spans_heads = false;  ///< One worker runs all the head slices of such an item.
};

struct MachineModel {
  std::vector<TileClass> tiles;  ///< In ascending order of `rows`.
  int32_t workers = 1;           ///< Threads or thread blocks that run at the same time.
  /// A kernel takes `key_step` keys at a time, from an item's key_begin rounded down to `key_alignment`.
  int32_t key_step = 1;
  int32_t key_alignment = 1;
  double bytes_per_ns = 1;          ///< Memory bandwidth, of all workers together.
  double partial_bytes_per_ns = 1;  ///< The rate at which they write partial states and merge them.
  /// The time to read a key again, from a hardware cache, as a fraction of the time to read it from memory.
  double reread_cost = 0.25;
  double merge_start = 0;        ///< The fixed cost of a merge.
  int32_t small_merge_rows = 0;  ///< A merge of at most this many rows costs `small_merge_start` instead.
  double small_merge_start = 0;
  double unevenness = 0;          ///< The fraction by which one worker may be slower than the rest.
  double top_speedup = 1;         ///< A lone worker's bandwidth, as a multiple of bytes_per_ns / workers.
  int32_t pieces_per_worker = 4;  ///< Split-KV cuts one worker's share of the work into at most this many.
  /// The most keys that a kernel can accumulate within the accuracy bound. No work item has more.
  int32_t max_item_keys = kMaxCount;
  /// Whether to mix memory-bound items among the compute-bound ones, and not leave them to the end.
  bool interleaves = false;
  /// The fraction by which pages of one token slow a kernel down. By default they are a last resort.
  double token_page_slowdown = 1e9;
  /// A kernel can run several head slices of an item at once, if it has no more rows and keys than these.
  int32_t short_item_rows = 0;
  int32_t short_item_keys = 0;
  /// A batch-invariant plan stacks requests of up to `invariant_request_rows` rows into tiles of up to
  /// `invariant_tile_rows`. The kernels must give such a row the same bits in any of those tiles.
  int32_t invariant_request_rows = 0;
  int32_t invariant_tile_rows = 0;

  [[nodiscard]] int32_t widest_tile() const { return tiles.back().rows; }
  [[nodiscard]] const TileClass& tile_for(int32_t rows) const {
    return *std::ranges::lower_bound(tiles, rows, {}, &TileClass::rows);
  }
};

}  // namespace cascadekv
