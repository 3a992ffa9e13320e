#include "plan/candidates.h"

#include <array>

#include "plan/cells.h"

namespace cascadekv::planner {
namespace {

/// The group sizes to try for a divided forest, in tiles. Each group fetches its keys from memory again,
/// which favours large groups, but a small one has fewer branches to spend its partial states on.
constexpr std::array kTilesPerGroup{4.0, 1.0, 0.5};
/// The least factor by which the penalty on partial states grows from one attempt to the next.
constexpr double kMinPenaltyGrowth = 2;
/// Predictions err by a few percent, so a plan with more work must be faster by this factor to be chosen.
constexpr double kMarginForMoreWork = 1.03;

/// No plan without sharing can finish before this.
double unshared_lower_bound(const Requests& requests, const Costs& costs) {
  double work = 0;
  for (const Request& request : requests.list) {
    if (!request.is_idle()) work += costs.per_key(request.queries) * requests.visible(request, 0).size();
  }
  return work / costs.machine().workers;
}

/// Before any split, each query of each tile writes one partial state at most.
double states_in(const Tiling& tiling) { return static_cast<double>(tiling.queries.size()); }

/// The same for segments that are yet to be tiled. It is exact unless a mask hides keys from some queries.
double states_in(const Forest& forest, const std::vector<Segment>& segments) {
  double states = 0;
  for (const Segment& segment : segments) states += forest.nodes[segment.node].queries;
  return states;
}

/// Raises the cost of a partial state until folding leaves no more than `max_states`. This ends, because at a
/// high enough cost no more than two for each row are left.
Tiling fold_to_fit(const Forest& forest, double max_states, Costs costs) {
  while (true) {
    const std::vector<Segment> segments = fold_where_cheaper(forest, costs);
    // Under a sliding window, only tiling tells which queries take part in a segment.
    double states = forest.requests.window == 0 ? states_in(forest, segments) : 0;
    if (states <= max_states) {
      Tiling tiling = make_tiles(forest, segments, costs, Share::automatic);
      states = states_in(tiling);
      if (states <= max_states) return tiling;
    }
    costs.penalize_partials(std::max(kMinPenaltyGrowth, states / max_states));
  }
}

Tiling fold_to_fit(const DividedForest& divided, double max_states, const Costs& costs) {
  Tiling tiling = fold_to_fit(divided.forest, max_states, costs);
  for (Tile& tile : tiling.tiles) tile.node = divided.originals[tile.node];
  return tiling;
}

/// Whether some requests fill a tile by themselves, and others do not.
bool is_mixed(const Requests& requests, const Costs& costs) {
  const auto [fewest, most] = std::ranges::minmax(requests.list, {}, &Request::queries);
  return fewest.queries < costs.queries_per_tile() && most.queries >= costs.queries_per_tile();
}

}  // namespace

Candidate best_candidate(const Forest& forest, Share share, std::optional<int64_t> num_splits,
                         const Costs& costs) {
  const int32_t rows = forest.requests.rows;
  const auto tile = [&](const std::vector<Segment>& segments) {
    return make_tiles(forest, segments, costs, share);
  };
  const auto split = [&](Tiling tiling) {
    Splitting splitting = split_tiles(tiling, rows, costs, num_splits);
    return Candidate{std::move(tiling), std::move(splitting)};
  };
  const bool has_shared_nodes = forest.nodes.size() > forest.members.size();
  if (share != Share::automatic || !forest.is_from_table || !has_shared_nodes) {
    return split(tile(keep_all(forest)));
  }

  const double max_states = kMaxStatesPerRow * rows + costs.states_to_fill_device(rows);
  std::optional<Candidate> best;
  const auto consider = [&](Tiling tiling, double margin = 1) {
    if (states_in(tiling) > max_states) return;
    Candidate candidate = split(std::move(tiling));
    if (!best || margin * candidate.splitting.time < best->splitting.time) best = std::move(candidate);
  };

  const std::vector<Segment> folded = fold_where_cheaper(forest, costs);
  consider(tile(folded));
  if (!best) {
    consider(fold_to_fit(forest, max_states, costs));
    // In a deep tree, each node that is kept costs a partial state for every query below it. A group of
    // neighbours needs only one for the whole path above the point where its own requests part.
    for (const double tiles : kTilesPerGroup) {
      const int32_t group_queries = std::max(1, static_cast<int32_t>(tiles * costs.queries_per_tile()));
      consider(fold_to_fit(divide_forest(forest, group_queries), max_states, costs));
    }
  }
  // A prefill chunk gains little from the prefix that it shares with decodes, and pays in partial states.
  if (is_mixed(forest.requests, costs)) {
    consider(fold_to_fit(set_apart(forest, costs.queries_per_tile()), max_states, costs));
  }
  // Folding minimizes the total work, but latency decides the time of a batch too small to fill the device.
  // So sharing nothing and sharing everything are tried too.
  if (unshared_lower_bound(forest.requests, costs) < best->splitting.time) {
    for (const std::vector<Segment>& segments : {fold_all(forest, costs), keep_all(forest)}) {
      if (segments.size() != folded.size() && states_in(forest, segments) <= max_states)
        consider(tile(segments), kMarginForMoreWork);
    }
  }
  return std::move(*best);
}

Candidate invariant_candidate(const Forest& forest, std::optional<int64_t> num_splits, const Costs& costs) {
  Tiling tiling =
      num_splits ? make_tiles(forest, keep_all(forest), costs, Share::off) : tile_cells(forest, costs);
  Splitting splitting = num_splits ? split_tiles(tiling, forest.requests.rows, costs, num_splits)
                                   : keep_tiles_whole(tiling, costs);
  return {std::move(tiling), std::move(splitting)};
}

}  // namespace cascadekv::planner
