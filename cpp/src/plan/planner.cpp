#include "plan/planner.h"

#include <array>
#include <tuple>

#include "cascadekv/errors.h"
#include "contract/text.h"
#include "plan/capacity.h"
#include "plan/splitting.h"

namespace cascadekv::planner {
namespace {

struct Candidate {
  Tiling tiling;
  Splitting splitting;
};

Forest make_forest(const Batch& batch, const Requests& requests, Share share) {
  if (const auto* table = std::get_if<PageTable>(&batch.table)) {
    return share == Share::off ? flat_forest(*table, requests) : find_forest(*table, requests);
  }
  return level_forest(std::get<std::span<const Level>>(batch.table), requests, share != Share::off);
}

/// No plan without sharing can finish before this.
double unshared_lower_bound(const Requests& requests, const Costs& costs) {
  double work = 0;
  for (const Request& request : requests.list) {
    if (!request.is_idle()) work += costs.per_key(request.queries) * requests.visible(request, 0).size();
  }
  return work / costs.machine().workers;
}

Candidate choose(const Forest& forest, bool may_fold, const Requests& requests, const Costs& costs,
                 std::optional<ForcedSplits> forced) {
  const auto evaluate = [&](const std::vector<Segment>& segments) {
    Tiling tiling = make_tiles(forest, segments, requests, costs.queries_per_tile());
    Splitting splitting = split_tiles(tiling, requests.rows, costs, forced);
    return Candidate{std::move(tiling), std::move(splitting)};
  };
  if (!may_fold || forest.nodes.size() == forest.members.size()) return evaluate(keep_all(forest));

  // Folding weighs total work. A batch too small to fill the device is decided by latency instead,
  // so the two extremes get a hearing too.
  const std::vector<Segment> folded = fold_where_cheaper(forest, costs);
  Candidate best = evaluate(folded);
  const auto consider = [&](const std::vector<Segment>& segments) {
    if (segments.size() == folded.size()) return;
    Candidate other = evaluate(segments);
    if (other.splitting.time < best.splitting.time) best = std::move(other);
  };
  if (unshared_lower_bound(requests, costs) < best.splitting.time) {
    consider(fold_all(forest, costs));
    consider(keep_all(forest));
  }
  return best;
}

std::vector<int32_t> splits_by_tile(const Candidate& candidate) {
  std::vector<int32_t> splits(candidate.tiling.tiles.size(), 0);
  for (const Piece& piece : candidate.splitting.pieces) ++splits[piece.tile];
  return splits;
}

/// Gives each row with several contributions consecutive slots in order of position, so sums repeat exactly.
void assign_slots(Schedule& schedule, const std::vector<Tile>& tiles, const std::vector<int32_t>& splits,
                  int32_t rows) {
  const auto for_each_query = [&](auto visit) {
    for (size_t tile = 0; tile < tiles.size(); ++tile) {
      for (int32_t index = tiles[tile].queries.begin; index < tiles[tile].queries.end; ++index) {
        visit(schedule.queries[index], splits[tile]);
      }
    }
  };
  std::vector<int32_t> contributions(rows, 0);
  for_each_query([&](const TileQuery& query, int32_t count) { contributions[query.row] += count; });

  std::vector<int32_t> next_slot(rows, TileQuery::kFinal);
  for (int32_t row = 0; row < rows; ++row) {
    if (contributions[row] == 1) continue;
    if (contributions[row] > kMaxCount - schedule.slots) {
      throw ValueError(text("the batch needs more than the limit of ", kMaxCount, " partial states"));
    }
    schedule.merges.push_back({row, schedule.slots, contributions[row]});
    next_slot[row] = schedule.slots;
    schedule.slots += contributions[row];
  }
  for_each_query([&](TileQuery& query, int32_t count) {
    query.first_slot = next_slot[query.row];
    if (query.first_slot != TileQuery::kFinal) next_slot[query.row] += count;
  });
}

/// The most costly first, and among equals those that read the same keys side by side.
void order_items(Schedule& schedule, const std::vector<Tile>& tiles, const std::vector<Piece>& pieces) {
  if (std::ssize(pieces) > kMaxCount / schedule.slicing.count) {
    throw ValueError(text("the batch needs more than the limit of ", kMaxCount, " tasks"));
  }
  using Band = std::tuple<double, int32_t, int32_t>;  // -cost, and the page id and slot of the first key.
  std::vector<std::pair<Band, int32_t>> order;
  order.reserve(pieces.size());
  for (const Piece& piece : pieces) {
    const int32_t page = schedule.pages[tiles[piece.tile].first_page + piece.keys.begin / schedule.page_size];
    order.emplace_back(Band{-piece.cost, page, piece.keys.begin % schedule.page_size},
                       static_cast<int32_t>(order.size()));
  }
  std::ranges::sort(order);

  schedule.items.reserve(order.size());
  for (int32_t begin = 0, end = 0; begin < std::ssize(order); begin = end) {
    while (end < std::ssize(order) && order[end].first == order[begin].first) ++end;
    for (int32_t index = begin; index < end; ++index) {
      const Piece& piece = pieces[order[index].second];
      const Tile& tile = tiles[piece.tile];
      schedule.items.push_back({tile.queries.begin, tile.queries.size(), tile.first_page, piece.keys.begin,
                                piece.keys.end, piece.split, begin, end - begin});
    }
  }
}

std::vector<NodeDescription> describe_nodes(const Forest& forest, const std::vector<Tile>& tiles,
                                            const std::vector<int32_t>& splits) {
  std::vector<int32_t> node_splits(forest.nodes.size(), 0);
  for (size_t tile = 0; tile < tiles.size(); ++tile) {
    node_splits[tiles[tile].node] = std::max(node_splits[tiles[tile].node], splits[tile]);
  }
  std::vector<NodeDescription> nodes;
  nodes.reserve(forest.nodes.size());
  std::vector<int32_t> listed_as(
      forest.nodes.size());  // An empty, idle node is left out: it maps to its parent.
  for (size_t index = 0; index < forest.nodes.size(); ++index) {
    const Node& node = forest.nodes[index];
    const int32_t parent = node.parent == kNone ? kNone : listed_as[node.parent];
    const bool is_listed = !node.keys.empty() || node_splits[index] > 0;
    listed_as[index] = is_listed ? static_cast<int32_t>(nodes.size()) : parent;
    if (is_listed)
      nodes.push_back({parent, node.keys.begin, node.keys.size(), node.members.size(), node_splits[index]});
  }
  return nodes;
}

Candidate cut_at_fixed_keys(const Forest& forest, const Requests& requests, const Costs& costs) {
  Tiling tiling = make_tiles(forest, keep_all(forest), requests, costs.queries_per_tile());
  Splitting splitting = split_at_fixed_keys(tiling, forest, requests, costs);
  return {std::move(tiling), std::move(splitting)};
}

Planned plan_as(Share share, std::optional<ForcedSplits> forced, const Batch& batch, const Requests& requests,
                const Heads& heads, const Costs& costs) {
  const Forest forest = make_forest(batch, requests, share);
  const bool may_fold = share == Share::automatic && std::holds_alternative<PageTable>(batch.table);
  Candidate chosen = heads.is_invariant && !forced ? cut_at_fixed_keys(forest, requests, costs)
                                                   : choose(forest, may_fold, requests, costs, forced);
  const std::vector<Tile>& tiles = chosen.tiling.tiles;
  const std::vector<int32_t> splits = splits_by_tile(chosen);

  Planned planned;
  planned.demands = {requests.rows, requests.page_size, chosen.tiling.highest_page};
  Schedule& schedule = planned.schedule;
  schedule.queries = std::move(chosen.tiling.queries);
  schedule.pages = std::move(chosen.tiling.pages);
  schedule.page_size = requests.page_size;
  schedule.slicing = costs.slicing();
  assign_slots(schedule, tiles, splits, requests.rows);
  order_items(schedule, tiles, chosen.splitting.pieces);

  const int64_t token_bytes = int64_t{heads.bytes_per_key()} * heads.kv_heads;
  Description& description = planned.description;
  description.nodes = describe_nodes(forest, tiles, splits);
  description.work_items = std::ssize(schedule.items);
  description.partial_states = schedule.slots;
  description.bytes_read = chosen.tiling.tokens * token_bytes;
  for (const Request& request : requests.list) {
    description.bytes_read_unshared += (request.length - request.first_key) * token_bytes;
  }
  return planned;
}

}  // namespace

Planned make_plan(const Batch& batch, const PlanOptions& options, const Heads& heads,
                  const MachineModel& machine, std::optional<ScheduleSize> room) {
  if (options.num_splits && *options.num_splits < 1) {
    throw ValueError(text("num_splits is ", *options.num_splits, ", expected >= 1"));
  }
  const Costs costs(machine, heads);
  const Requests requests = read_requests(batch, options);
  const Share share = heads.is_invariant ? Share::off : options.share;
  std::optional<ForcedSplits> asked;
  // The limit on a sum follows the batch's rows, which invariant cuts must not.
  if (options.num_splits) asked = {*options.num_splits, heads.is_invariant};
  if (!options.capacity) return plan_as(share, asked, batch, requests, heads, costs);

  check_capacity(*options.capacity, batch, requests);
  if (!room) room = room_for(*options.capacity, batch, requests, options, costs);
  // Later ways are slower and need less room. The last needs no partial state for an ordinary table.
  const std::array<std::pair<Share, std::optional<ForcedSplits>>, 5> ways{
      {{share, asked},
       {share, ForcedSplits{1}},
       {Share::off, asked},
       {Share::off, ForcedSplits{1}},
       {Share::off, ForcedSplits{1, true}}}};
  for (const auto& [sharing, forced] : std::span(ways).first(heads.is_invariant ? 1 : ways.size())) {
    Planned planned = plan_as(sharing, forced, batch, requests, heads, costs);
    planned.room = room;
    if (planned.schedule.size().fits_in(*room)) return planned;
  }
  throw ValueError(
      "the batch has more levels or splits than the capacity has room for; make the plan from the deepest "
      "table");
}

}  // namespace cascadekv::planner
