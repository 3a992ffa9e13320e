// Batch-invariant plans. A request's keys are cut on a grid of positions that depends on nothing but its
// number of queries, and each of its rows gets one partial state for each cell that it sees. Requests share a
// cell only if they have all of it in common, so sharing changes who computes a state, but not the state.
//
//     cells        |   0   |   1   |   2   |
//     request 0     AAAAAAA BBBBbbb b          Cell 0 is read once. Cell 1 is not shared, although
//     request 1     AAAAAAA BBBBccc ccc        its first keys are.
#pragma once

#include "plan/costs.h"
#include "plan/tiling.h"

namespace cascadekv::planner {

/// A cell has at least this many keys for each query, which bounds a request's partial states by its length.
inline constexpr int64_t kCellKeysPerQuery = 128;

/// A power of two that no cell is longer than.
int32_t longest_cell(const Costs& costs);
/// How many cells a request of so many tokens has at most, if none is held to longest_cell.
int32_t most_cells(int32_t tokens);

/// Each tile lies in one cell, and is not to be split.
Tiling tile_cells(const Forest& forest, const Costs& costs);

}  // namespace cascadekv::planner
