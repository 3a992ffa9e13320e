// Decides which nodes of a forest are worth a pass of their own.
#pragma once

#include <vector>

#include "plan/costs.h"
#include "plan/forest.h"

namespace cascadekv::planner {

/// One pass of a node's queries over keys: its own, after those of any ancestors folded into it.
struct Segment {
  int32_t node;
  Interval keys;   ///< Positions; never empty.
  double fetched;  ///< Its share of the tokens that come from memory. A re-read counts for less.
};

/// A segment for every node that has visible keys.
std::vector<Segment> keep_all(const Forest& forest);

/// Folds a node into its children where re-reading it costs less than a partial state for each query.
/// Needs a forest from find_forest.
std::vector<Segment> fold_where_cheaper(const Forest& forest, const Costs& costs);

/// A segment for every request. Needs a forest from find_forest.
std::vector<Segment> fold_all(const Forest& forest, const Costs& costs);

}  // namespace cascadekv::planner
