// Stacks the queries of each segment into tiles.
#pragma once

#include <vector>

#include "plan/sharing.h"

namespace cascadekv::planner {

struct Tile {
  int32_t node;
  Interval queries;    ///< Into Tiling::queries.
  int32_t first_page;  ///< Into Tiling::pages.
  /// What its queries see, numbered from slot 0 of that page. These keys lie within [first_key, length) of
  /// every request in the tile, so one request's keys never reach another's result.
  Interval keys;
  double fetched;    ///< Its memory traffic, as a fraction of those keys.
  int32_t cell = 0;  ///< In a batch-invariant plan, which of its node's cells it reads.
};

struct Tiling {
  std::vector<Tile> tiles;
  std::vector<TileQuery> queries;  ///< Without slots. One row's entries are in order of position.
  std::vector<int32_t> pages;
  int32_t highest_page = -1;
  int64_t tokens = 0;  ///< The keys read. Those that several tiles read together count once.
};

/// Leaves out queries that see nothing of a segment. `share` is passed on to cover_windows.
/// Throws ValueError for a negative id in a page that some query sees.
Tiling make_tiles(const Forest& forest, const std::vector<Segment>& segments, const Costs& costs,
                  Share share);

/// Adds tiles of up to `width` queries, in which `members` read `keys` of a node. Their keys are numbered
/// from the page in which those begin.
void add_rectangle(Tiling& tiling, const Forest& forest, int32_t node, std::span<const int32_t> members,
                   Interval keys, int32_t width);

}  // namespace cascadekv::planner
