// Tries the ways of sharing a forest, and keeps the one that is predicted to finish first.
#pragma once

#include "plan/splitting.h"

namespace cascadekv::planner {

/// Automatic sharing gives the average row at most this many partial states. Costs::states_to_fill_device
/// more are allowed in all, so the limit leaves small batches alone.
inline constexpr double kMaxStatesPerRow = 4;

struct Candidate {
  Tiling tiling;
  Splitting splitting;
};

/// Only a forest from a table, under Share::automatic, has a choice. Any other is shared node for node.
Candidate best_candidate(const Forest& forest, Share share, std::optional<int64_t> num_splits,
                         const Costs& costs);

/// The candidate of a batch-invariant plan. With num_splits, the forest must share nothing.
Candidate invariant_candidate(const Forest& forest, std::optional<int64_t> num_splits, const Costs& costs);

}  // namespace cascadekv::planner
