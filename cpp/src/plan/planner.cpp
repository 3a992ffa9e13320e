#include "plan/planner.h"

#include "cascadekv/errors.h"
#include "contract/text.h"
#include "plan/candidates.h"
#include "plan/capacity.h"
#include "plan/ordering.h"
#include "plan/ragged.h"

namespace cascadekv::planner {
namespace {

std::vector<NodeDescription> describe_nodes(const Forest& forest, const Candidate& chosen) {
  std::vector<int32_t> splits(forest.nodes.size(), 0);  // The most of any of the node's tiles.
  for (const Piece& piece : chosen.splitting.pieces) {
    const Tile& tile = chosen.tiling.tiles[piece.tile];
    splits[tile.node] = std::max(splits[tile.node], tile.cell + piece.split + 1);
  }
  std::vector<NodeDescription> nodes;
  nodes.reserve(forest.nodes.size());
  // A node with no keys and no work is left out, and its parent stands for it.
  std::vector<int32_t> listed_as(forest.nodes.size());
  for (size_t index = 0; index < forest.nodes.size(); ++index) {
    const Node& node = forest.nodes[index];
    const int32_t parent = node.parent == kNone ? kNone : listed_as[node.parent];
    const bool is_listed = !node.keys.empty() || splits[index] > 0;
    listed_as[index] = is_listed ? static_cast<int32_t>(nodes.size()) : parent;
    if (is_listed) {
      nodes.push_back({parent, node.keys.begin, node.keys.size(), node.members.size(), splits[index]});
    }
  }
  return nodes;
}

/// The first schedule that fits in `room`: with the splits asked for, or else with as few as possible.
std::optional<Planned> schedule_within(const ScheduleSize& room, const Forest& forest,
                                       const PlanOptions& options, const Heads& heads,
                                       const MachineModel& machine) {
  Planned planned = schedule_forest(forest, options.share, options.num_splits, heads, machine);
  // Other splits would change the bits of a batch-invariant plan.
  if (!planned.schedule.size().fits_in(room) && options.num_splits != 1 && !heads.is_invariant) {
    planned = schedule_forest(forest, options.share, 1, heads, machine);
  }
  if (!planned.schedule.size().fits_in(room)) return std::nullopt;
  planned.room = room;
  return planned;
}

}  // namespace

std::optional<std::string> Demands::excess_over(int64_t pool_pages) const {
  if (highest_page < pool_pages) return std::nullopt;
  if (unpaged_tokens) {
    return text("the lengths add up to ", *unpaged_tokens, " tokens, but the plan ran with only ",
                pool_pages);
  }
  return text("the table uses page id ", highest_page, ", but the plan ran with a pool of only ", pool_pages,
              " pages");
}

Planned schedule_forest(const Forest& forest, Share share, std::optional<int64_t> num_splits,
                        const Heads& heads, const MachineModel& machine) {
  if (num_splits && *num_splits < 1) throw ValueError(text("num_splits is ", *num_splits, ", expected >= 1"));
  const Requests& requests = forest.requests;
  const Costs costs(machine, heads);
  Candidate chosen = heads.is_invariant ? invariant_candidate(forest, num_splits, costs)
                                        : best_candidate(forest, share, num_splits, costs);

  Planned planned;
  planned.demands = {requests.rows, requests.page_size, chosen.tiling.highest_page};
  const int64_t token_bytes = int64_t{heads.bytes_per_key()} * heads.kv_heads;
  Description& description = planned.description;
  description.nodes = describe_nodes(forest, chosen);
  description.bytes_read = chosen.tiling.tokens * token_bytes;
  for (const Request& request : requests.list) {
    description.bytes_read_unshared += (request.length - request.first_key) * token_bytes;
  }
  planned.schedule = make_schedule(std::move(chosen.tiling), chosen.splitting.pieces, requests, costs);
  description.work_items = std::ssize(planned.schedule.items);
  description.partial_states = planned.schedule.slots;
  return planned;
}

Planned make_plan(const Batch& batch, const PlanOptions& options, const Heads& heads,
                  const MachineModel& machine, std::optional<ScheduleSize> room) {
  if (const auto* ragged = std::get_if<Ragged>(&batch.table)) {
    return plan_ragged(*ragged, batch.q_lens, options, heads, machine, room);
  }
  PlanOptions used = options;
  // Forced splits are fractions of a request's length, so they are not the cells of another.
  if (heads.is_invariant && options.num_splits) used.share = Share::off;
  const Forest forest = make_forest(batch, used);
  if (!used.capacity) return schedule_forest(forest, used.share, used.num_splits, heads, machine);

  check_capacity(*used.capacity, batch, forest.requests);
  if (!room) room = room_for(batch, used, forest.requests.page_size, Costs(machine, heads));
  std::optional<Planned> planned = schedule_within(*room, forest, used, heads, machine);
  if (!planned && used.share != Share::off) {
    used.share = Share::off;
    planned = schedule_within(*room, make_forest(batch, used), used, heads, machine);
  }
  if (!planned) {
    throw ValueError(
        "the batch has more levels than the capacity has room for; make the plan from the deepest table");
  }
  return std::move(*planned);
}

}  // namespace cascadekv::planner
