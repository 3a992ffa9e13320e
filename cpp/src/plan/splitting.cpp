#include "plan/splitting.h"

#include <array>
#include <limits>
#include <span>

#include "cascadekv/errors.h"
#include "contract/text.h"
#include "plan/makespan.h"

namespace cascadekv::planner {
namespace {

/// The piece costs to try, as multiples of one worker's share of all the work.
constexpr std::array kPieceSizes{2.0, 1.5, 1.25, 1.12, 1.05, 1.0, 0.9, 0.75, 0.55, 0.36, 0.27, 0.13, 0.065};
/// The search ends at a prediction within this factor of perfect balance.
constexpr double kGoodEnough = 1.02;
constexpr int kNewtonIterations = 4;

/// The cost model of one tile. A step is `key_step` keys, and times are those of one task.
struct TileCost {
  int32_t steps;
  int32_t queries;
  int32_t tasks;           // For each piece.
  double per_task;         // The fixed cost.
  double per_step;         // Compute time. apply_bandwidth raises it to the memory time, if that is longer.
  double fetch_step;       // Memory time, with an even share of the bandwidth.
  double tail_factor = 1;  // Multiplies per_step at the tail of a run, when the other workers are idle.
  int32_t count = 1;       // How many equal tiles this stands for.
  bool is_memory_bound = fetch_step > per_step;

  [[nodiscard]] double cost(int32_t piece_steps) const { return per_task + per_step * piece_steps; }
  [[nodiscard]] double all_tasks() const { return static_cast<double>(tasks) * count; }
  [[nodiscard]] auto sort_key() const { return std::tie(steps, queries, fetch_step); }
};

/// How to cut all tiles. The default cuts only those that are too long for one work item.
struct Policy {
  double max_cost = std::numeric_limits<double>::infinity();  // Of one task.
  bool is_even = true;  // Otherwise every piece but a tile's last is as long as allowed.
};

/// `long_count` pieces of `long_steps`, then `short_count` of `short_steps`.
struct Cut {
  int32_t long_steps;
  int32_t long_count;
  int32_t short_steps;
  int32_t short_count;

  static Cut even(int32_t steps, int32_t pieces) {
    return {steps / pieces + 1, steps % pieces, steps / pieces, pieces - steps % pieces};
  }
  [[nodiscard]] int32_t pieces() const { return long_count + short_count; }
};

Cut cut_by(const Policy& policy, const TileCost& tile, int32_t max_item_steps) {
  const double allowed = std::min<double>((policy.max_cost - tile.per_task) / tile.per_step, max_item_steps);
  if (allowed >= tile.steps) return Cut::even(tile.steps, 1);
  const auto longest = static_cast<int32_t>(std::max(1.0, allowed));
  if (policy.is_even) return Cut::even(tile.steps, ceil_div(tile.steps, longest));
  return {longest, tile.steps / longest, tile.steps % longest, tile.steps % longest == 0 ? 0 : 1};
}

/// Where a kernel's first step over the tile begins.
int32_t aligned_begin(const Tile& tile, const MachineModel& machine) {
  return tile.keys.begin / machine.key_alignment * machine.key_alignment;
}

TileCost cost_of(const Tile& tile, const Costs& costs) {
  const MachineModel& machine = costs.machine();
  const TileClass& tile_class = costs.tile_for(tile.queries.size());
  const int32_t tasks = tile_class.spans_heads ? 1 : costs.slicing().count;
  const int32_t slices_per_task = costs.slicing().count / tasks;
  const int32_t steps = ceil_div(tile.keys.end - aligned_begin(tile, machine), machine.key_step);
  return {.steps = steps,
          .queries = tile.queries.size(),
          .tasks = tasks,
          .per_task = tile_class.per_task * slices_per_task,
          .per_step = tile_class.per_key * machine.key_step * slices_per_task,
          .fetch_step = costs.per_fetch() * tile.fetched * tile.keys.size() / steps / tasks};
}

std::vector<TileCost> join_equal_neighbours(const std::vector<TileCost>& tiles) {
  std::vector<TileCost> joined;
  for (const TileCost& tile : tiles) {
    if (!joined.empty() && joined.back().sort_key() == tile.sort_key()) {
      joined.back().count += tile.count;
    } else {
      joined.push_back(tile);
    }
  }
  return joined;
}

/// One entry for each set of equal tiles, so that the search takes little time for a large, regular batch.
std::vector<TileCost> count_equal(const std::vector<TileCost>& tiles) {
  std::vector<TileCost> runs = join_equal_neighbours(tiles);  // Which leaves little to sort.
  std::ranges::sort(runs, {}, &TileCost::sort_key);
  return join_equal_neighbours(runs);
}

/// Compute-bound tiles leave bandwidth to the memory-bound ones, whose steps then take only f * fetch_step.
/// Returns the f that keeps memory just saturated, or 0 if none does. With sums over all steps of all tasks:
///     sum(max(per_step, f * fetch_step)) = sum(fetch_step)
double solve_fetch_factor(const std::vector<TileCost>& tiles) {
  double all_fetches = 0;
  for (const TileCost& tile : tiles) all_fetches += tile.all_tasks() * tile.steps * tile.fetch_step;
  double factor = 1;
  for (int iteration = 0; iteration < kNewtonIterations; ++iteration) {  // The left side is convex in f.
    double compute_bound = 0;
    double memory_bound = 0;
    for (const TileCost& tile : tiles) {
      const double steps = tile.all_tasks() * tile.steps;
      if (factor * tile.fetch_step > tile.per_step) {
        memory_bound += steps * tile.fetch_step;
      } else {
        compute_bound += steps * tile.per_step;
      }
    }
    if (memory_bound == 0 || compute_bound >= all_fetches) return 0;
    factor = (all_fetches - compute_bound) / memory_bound;
  }
  return factor;
}

void apply_bandwidth(std::vector<TileCost>& tiles, double fetch_factor, const MachineModel& machine) {
  for (TileCost& tile : tiles) {
    const double per_step_alone = std::max(tile.per_step, tile.fetch_step / machine.top_speedup);
    tile.per_step = std::max(tile.per_step, fetch_factor * tile.fetch_step);
    tile.tail_factor = std::min(1.0, per_step_alone / tile.per_step);
  }
}

class PolicySearch {
 public:
  /// `always_merges`: some row is in several tiles, so there is a merge even if nothing is split.
  PolicySearch(std::vector<TileCost> tiles, int32_t rows, bool always_merges, const Costs& costs)
      : tiles_(std::move(tiles)),
        rows_(rows),
        always_merges_(always_merges),
        max_item_steps_(costs.max_item_steps()),
        costs_(costs) {}

  /// The best policy and its predicted time.
  std::pair<Policy, double> run() {
    const MachineModel& machine = costs_.machine();
    double work = 0;
    double longest = 0;
    for (const TileCost& tile : tiles_) {
      work += tile.all_tasks() * tile.cost(tile.steps);
      longest = std::max(longest, tile.cost(tile.steps));
    }
    const double work_per_worker = work / machine.workers;
    const Prediction unsplit = predict({});
    const double perfect = work_per_worker + unsplit.merge_time;
    const double max_results = unsplit.results + kMaxDeviceFills * costs_.states_to_fill_device(rows_);

    std::pair<Policy, double> best{{}, unsplit.time};
    for (const double size : kPieceSizes) {
      if (best.second <= kGoodEnough * perfect || size * machine.pieces_per_worker < 1) break;
      if (size * work_per_worker >= longest) continue;
      for (const bool is_even : {true, false}) {
        const Policy policy{size * work_per_worker, is_even};
        const Prediction split = predict(policy);
        if (split.time < best.second && split.results <= max_results) best = {policy, split.time};
      }
    }
    return best;
  }

 private:
  struct Prediction {
    double time;  // With the merge.
    double merge_time;
    double results;  // Partial states and final rows that the work items write.
  };

  Prediction predict(const Policy& policy) {
    tasks_.clear();
    double work = 0;
    double longest = 0;
    double longest_at_tail = 0;
    const auto add_tasks = [&](const TileCost& tile, int32_t steps, int32_t pieces) {
      if (pieces == 0) return;
      tasks_.push_back({tile.cost(steps), int64_t{tile.tasks} * tile.count * pieces});
      work += tile.cost(steps) * tile.all_tasks() * pieces;
      longest = std::max(longest, tile.cost(steps));
      longest_at_tail = std::max(longest_at_tail, tile.cost(steps) * tile.tail_factor);
    };
    double results = 0;
    double partials = 0;
    double merged_queries = 0;
    for (const TileCost& tile : tiles_) {
      const Cut cut = cut_by(policy, tile, max_item_steps_);
      add_tasks(tile, cut.long_steps, cut.long_count);
      add_tasks(tile, cut.short_steps, cut.short_count);
      const double queries = static_cast<double>(tile.queries) * tile.count;
      results += queries * cut.pieces();
      if (cut.pieces() == 1 && !always_merges_) continue;
      merged_queries += queries;
      partials += queries * cut.pieces();
    }
    // The tail is the time from a perfectly balanced end to the real one. A slow worker lengthens it, since
    // no other can take over a task that has begun. The bandwidth that idle workers leave shortens it.
    const MachineModel& machine = costs_.machine();
    const double balanced_end = work / machine.workers;
    const double last_end = predict_makespan(tasks_, machine.workers) + machine.unevenness * longest;
    const double tail_factor = longest == 0 ? 1 : longest_at_tail / longest;
    const double merge = merge_time(partials, merged_queries);
    return {balanced_end + tail_factor * (last_end - balanced_end) + merge, merge, results};
  }

  [[nodiscard]] double merge_time(double partials, double merged_queries) const {
    if (partials == 0) return 0;
    const MachineModel& machine = costs_.machine();
    const bool is_small = std::min<double>(merged_queries, rows_) <= machine.small_merge_rows;
    const double start = is_small ? machine.small_merge_start : machine.merge_start;
    return start + partials * costs_.per_partial() / machine.workers;
  }

  std::vector<TileCost> tiles_;
  int32_t rows_;
  bool always_merges_;
  int32_t max_item_steps_;
  const Costs& costs_;
  std::vector<EqualTasks> tasks_;  // Reused by each prediction.
};

/// Cuts `keys`, in steps of `step_keys` keys that are counted from `origin`.
void add_pieces(Splitting& splitting, int32_t tile, Interval keys, int32_t origin, int32_t step_keys,
                const Cut& cut) {
  if (cut.pieces() > kMaxCount - std::ssize(splitting.pieces)) {
    throw ValueError(text("the batch needs more than the limit of ", kMaxCount, " work items"));
  }
  for (int32_t split = 0; split < cut.pieces(); ++split) {
    const int32_t end = origin + step_keys * (split < cut.long_count ? cut.long_steps : cut.short_steps);
    splitting.pieces.push_back({tile, split, Interval{origin, end}.within(keys), 0});
    origin = end;
  }
}

}  // namespace

Splitting split_tiles(const Tiling& tiling, int32_t rows, const Costs& costs,
                      std::optional<int64_t> num_splits) {
  const MachineModel& machine = costs.machine();
  std::vector<TileCost> tile_costs;
  tile_costs.reserve(tiling.tiles.size());
  for (const Tile& tile : tiling.tiles) tile_costs.push_back(cost_of(tile, costs));
  std::vector<TileCost> distinct = count_equal(tile_costs);
  const double fetch_factor = solve_fetch_factor(distinct);
  apply_bandwidth(distinct, fetch_factor, machine);
  apply_bandwidth(tile_costs, fetch_factor, machine);
  const bool always_merges = std::ssize(tiling.queries) > rows;
  const auto [policy, time] = PolicySearch(std::move(distinct), rows, always_merges, costs).run();

  const int32_t max_item_steps = costs.max_item_steps();
  Splitting splitting{.pieces = {}, .time = time};
  splitting.pieces.reserve(tile_costs.size());
  for (int32_t index = 0; index < std::ssize(tile_costs); ++index) {
    const Tile& tile = tiling.tiles[index];
    const int32_t steps = tile_costs[index].steps;
    const int32_t origin = aligned_begin(tile, machine);
    if (!num_splits) {
      const Cut cut = cut_by(policy, tile_costs[index], max_item_steps);
      add_pieces(splitting, index, tile.keys, origin, machine.key_step, cut);
    } else if (*num_splits <= steps) {
      const int32_t pieces = std::max(static_cast<int32_t>(*num_splits), ceil_div(steps, max_item_steps));
      add_pieces(splitting, index, tile.keys, origin, machine.key_step, Cut::even(steps, pieces));
    } else {  // There are too few whole steps, so the cuts fall between any two keys.
      const auto pieces = static_cast<int32_t>(std::min<int64_t>(*num_splits, tile.keys.size()));
      add_pieces(splitting, index, tile.keys, tile.keys.begin, 1, Cut::even(tile.keys.size(), pieces));
    }
  }
  for (Piece& piece : splitting.pieces) {
    piece.cost = tile_costs[piece.tile].cost(ceil_div(piece.keys.size(), machine.key_step));
    piece.is_memory_bound = tile_costs[piece.tile].is_memory_bound;
  }
  return splitting;
}

Splitting keep_tiles_whole(const Tiling& tiling, const Costs& costs) {
  Splitting splitting;
  splitting.pieces.reserve(tiling.tiles.size());
  for (const Tile& tile : tiling.tiles) {
    const TileClass& tile_class = costs.tile_for(tile.queries.size());
    splitting.pieces.push_back({static_cast<int32_t>(splitting.pieces.size()), 0, tile.keys,
                                tile_class.per_task + tile_class.per_key * tile.keys.size()});
  }
  return splitting;
}

}  // namespace cascadekv::planner
