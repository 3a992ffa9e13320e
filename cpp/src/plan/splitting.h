// Cuts the keys of tiles into pieces, so that all workers finish together.
#pragma once

#include <optional>
#include <vector>

#include "plan/costs.h"
#include "plan/tiling.h"

namespace cascadekv::planner {

/// Rounding builds up in a float32 running sum, and over many more keys than this it passes the stated bound.
inline constexpr int64_t kKeysInOneSum = 1 << 15;

/// Fixed pieces grow with a request's queries and with its length, which bounds its partial states.
inline constexpr int64_t kFixedKeysPerQuery = 128;
inline constexpr int64_t kMostFixedPieces = 64;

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

/// How many pieces every tile gets, in place of the planner's choice.
struct ForcedSplits {
  int64_t count;
  bool is_exact = false;  ///< Otherwise a tile gets more if a sum would run over twice the usual limit.
};

/// Tries several piece sizes and keeps the one predicted to finish first, unless the count is forced.
Splitting split_tiles(const Tiling& tiling, int32_t rows, const Costs& costs,
                      std::optional<ForcedSplits> forced);

/// Cuts that depend on a tile's own request alone. The forest must share nothing.
Splitting split_at_fixed_keys(const Tiling& tiling, const Forest& forest, const Requests& requests,
                              const Costs& costs);

}  // namespace cascadekv::planner
