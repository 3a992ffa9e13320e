// Stacks the queries of each segment into tiles.
#pragma once

#include <vector>

#include "plan/sharing.h"

namespace cascadekv::planner {

struct Tile {
  int32_t node;
  Interval queries;    ///< Into Tiling::queries.
  int32_t first_page;  ///< Into Tiling::pages.
  Interval keys;       ///< What its queries see, numbered from slot 0 of that page.
  double fetched;      ///< The fraction of those keys that it is the one to fetch from memory.
};

struct Tiling {
  std::vector<Tile> tiles;
  std::vector<TileQuery> queries;  ///< Without slots. One row's entries are in order of position.
  std::vector<int32_t> pages;
  int32_t highest_page = -1;
  int64_t tokens = 0;  ///< In all segments.
};

/// Leaves out queries that see nothing of a segment. Throws ValueError for a negative live page id.
Tiling make_tiles(const Forest& forest, const std::vector<Segment>& segments, const Requests& requests,
                  int32_t queries_per_tile);

}  // namespace cascadekv::planner
