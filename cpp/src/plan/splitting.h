// Cuts the keys of tiles into pieces, so that all workers finish together.
#pragma once

#include <optional>
#include <vector>

#include "plan/costs.h"
#include "plan/tiling.h"

namespace cascadekv::planner {

struct Piece {
  int32_t tile;
  int32_t split;
  Interval keys;
  double cost;  ///< Of one of its tasks.
};

struct Splitting {
  std::vector<Piece> pieces;  ///< Tile by tile, in order of position.
  double time = 0;            ///< Predicted for the whole run, in nanoseconds.
};

/// Tries several piece sizes and keeps the one predicted to finish first, unless `num_splits` dictates.
Splitting split_tiles(const Tiling& tiling, int32_t rows, const Costs& costs,
                      std::optional<int64_t> num_splits);

}  // namespace cascadekv::planner
