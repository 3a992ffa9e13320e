// Split-KV: cuts the keys of each tile into pieces, so that all workers finish together. A piece becomes one
// work item, and none has more keys than the machine's max_item_keys.
#pragma once

#include <optional>
#include <vector>

#include "plan/costs.h"
#include "plan/tiling.h"

namespace cascadekv::planner {

/// The planner's own splits add at most this many times Costs::states_to_fill_device. It is above 1 because a
/// tile that is just too long for one piece becomes two of half the size.
inline constexpr double kMaxDeviceFills = 2;

struct Piece {
  int32_t tile;
  int32_t split;  ///< Its index among the tile's pieces.
  Interval keys;
  double cost;  ///< Of one of its tasks.
  bool is_memory_bound = false;
};

struct Splitting {
  std::vector<Piece> pieces;  ///< Tile by tile, in order of position.
  double time = 0;            ///< Predicted for the whole run, in nanoseconds.
};

/// Tries several piece sizes and keeps the one predicted to finish first. With `num_splits`, each tile gets
/// that many pieces instead: fewer if it has too few keys, and more if it has too many.
Splitting split_tiles(const Tiling& tiling, int32_t rows, const Costs& costs,
                      std::optional<int64_t> num_splits);

/// One piece for each tile. It predicts no time.
Splitting keep_tiles_whole(const Tiling& tiling, const Costs& costs);

}  // namespace cascadekv::planner
