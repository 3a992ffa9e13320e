// Decides which nodes of a forest are read once for all their members. Any other node is folded into its
// children, each of which reads it again.
#pragma once

#include <vector>

#include "plan/costs.h"
#include "plan/forest.h"

namespace cascadekv::planner {

/// The keys that a node's members read together: those of any ancestors folded into it, and then its own.
struct Segment {
  int32_t node;
  Interval keys;   ///< Positions; never empty.
  double fetched;  ///< Its memory traffic, in tokens. A token that is read again counts as `reread_cost`.
};

/// A segment for every node that has visible keys.
std::vector<Segment> keep_all(const Forest& forest);

/// Folds a node into its children where re-reading it costs less than a partial state for each query.
/// Needs a forest from a table.
std::vector<Segment> fold_where_cheaper(const Forest& forest, const Costs& costs);

/// A segment for every request. Needs a forest from a table.
std::vector<Segment> fold_all(const Forest& forest, const Costs& costs);

}  // namespace cascadekv::planner
