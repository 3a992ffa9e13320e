#include "plan/splitting.h"

#include <array>
#include <bit>
#include <limits>
#include <span>

#include "cascadekv/errors.h"
#include "contract/text.h"
#include "plan/makespan.h"

namespace cascadekv::planner {
namespace {

/// The piece sizes to try, as multiples of one worker's share of all the work.
constexpr std::array kShares{2.0, 1.5, 1.25, 1.12, 1.05, 1.0, 0.9, 0.75, 0.55, 0.36, 0.27, 0.13, 0.065};
/// A prediction this near to perfect balance ends the search.
constexpr double kGoodEnough = 1.02;
constexpr int64_t kShortestFixedPiece = 512;

/// A tile as the search sees it. Times are for one task.
struct Load {
  int32_t steps;
  int32_t most_steps;  // In one piece.
  int32_t queries;
  int32_t tasks;      // For each piece.
  double per_task;    // The fixed cost.
  double per_step;    // Arithmetic, or after share_bandwidth the wait for memory if that is longer.
  double fetch_step;  // The wait for memory when all workers stream.
  double hurry = 1;   // What is left of per_step once other workers are idle.
  int32_t alike = 1;  // How many tiles this stands for.

  [[nodiscard]] double cost(int32_t piece_steps) const { return per_task + per_step * piece_steps; }
  [[nodiscard]] double all_tasks() const { return static_cast<double>(tasks) * alike; }
  [[nodiscard]] auto identity() const { return std::tie(steps, queries, fetch_step); }
};

/// No piece costs more than `budget`. Pieces are equal, or else all but the last are as long as allowed.
struct Policy {
  double budget = std::numeric_limits<double>::infinity();
  bool equal = true;
};

/// `long_count` pieces of `long_steps`, then `short_count` of `short_steps`.
struct Cut {
  int32_t long_steps;
  int32_t long_count;
  int32_t short_steps;
  int32_t short_count;

  static Cut equal(int32_t steps, int32_t parts) {
    return {steps / parts + 1, steps % parts, steps / parts, parts - steps % parts};
  }
  [[nodiscard]] int32_t parts() const { return long_count + short_count; }
};

Cut cut(const Load& load, const Policy& policy) {
  const double affordable =
      std::min<double>((policy.budget - load.per_task) / load.per_step, load.most_steps);
  if (affordable >= load.steps) return Cut::equal(load.steps, 1);
  const int32_t most = std::max(1, static_cast<int32_t>(affordable));
  if (policy.equal) return Cut::equal(load.steps, ceil_div(load.steps, most));
  return {most, load.steps / most, load.steps % most, load.steps % most == 0 ? 0 : 1};
}

Cut cut(const Load& load, const ForcedSplits& forced) {
  const int64_t fewest = forced.is_exact ? 1 : ceil_div<int64_t>(load.steps, int64_t{2} * load.most_steps);
  return Cut::equal(load.steps, static_cast<int32_t>(std::max(forced.count, fewest)));
}

int32_t first_step_key(const Tile& tile, const MachineModel& machine) {
  return tile.keys.begin / machine.key_alignment * machine.key_alignment;
}

/// A long prefill is allowed longer sums, or its partial states would outgrow its keys.
int32_t most_steps(int32_t rows, const Costs& costs) {
  const int64_t keys = std::max(kKeysInOneSum, int64_t{2} * rows * costs.slicing().group);
  return static_cast<int32_t>(std::min<int64_t>(keys / costs.machine().key_step, kMaxCount));
}

Load load_of(const Tile& tile, int32_t rows, const Costs& costs) {
  const MachineModel& machine = costs.machine();
  const TileClass& kind = costs.tile_for(tile.queries.size());
  const int32_t tasks = kind.spans_heads ? 1 : costs.slicing().count;
  const int32_t slices = costs.slicing().count / tasks;
  const int32_t steps = ceil_div(tile.keys.end - first_step_key(tile, machine), machine.key_step);
  return {.steps = steps,
          .most_steps = most_steps(rows, costs),
          .queries = tile.queries.size(),
          .tasks = tasks,
          .per_task = kind.per_task * slices,
          .per_step = kind.per_key * machine.key_step * slices,
          .fetch_step = costs.per_fetch() * tile.fetched * tile.keys.size() / steps / tasks};
}

std::vector<Load> distinct(std::vector<Load> loads) {
  std::ranges::sort(loads, {}, &Load::identity);
  std::vector<Load> result;
  for (const Load& load : loads) {
    if (!result.empty() && result.back().identity() == load.identity()) {
      ++result.back().alike;
    } else {
      result.push_back(load);
    }
  }
  return result;
}

/// Tiles bound by arithmetic leave their bandwidth to the others, which then stream faster than an even
/// share. Returns the factor on fetch_step at which all the work takes just as long as all the fetching.
double bandwidth_price(const std::vector<Load>& loads) {
  double fetching = 0;
  for (const Load& load : loads) fetching += load.all_tasks() * load.steps * load.fetch_step;
  double price = 1;
  for (int round = 0; round < 4; ++round) {  // Newton's method on a convex, piecewise linear function.
    double arithmetic = 0;
    double waiting = 0;
    for (const Load& load : loads) {
      const double steps = load.all_tasks() * load.steps;
      if (price * load.fetch_step > load.per_step) {
        waiting += steps * load.fetch_step;
      } else {
        arithmetic += steps * load.per_step;
      }
    }
    if (waiting == 0 || arithmetic >= fetching) return 0;
    price = (fetching - arithmetic) / waiting;
  }
  return price;
}

void share_bandwidth(std::vector<Load>& loads, double price, const MachineModel& machine) {
  for (Load& load : loads) {
    const double alone = std::max(load.per_step, load.fetch_step / machine.top_speedup);
    load.per_step = std::max(load.per_step, price * load.fetch_step);
    load.hurry = std::min(1.0, alone / load.per_step);
  }
}

class Search {
 public:
  Search(std::vector<Load> loads, int32_t rows, bool merges_anyway, const Costs& costs)
      : loads_(std::move(loads)), rows_(rows), merges_anyway_(merges_anyway), costs_(costs) {}

  /// The best policy and its predicted time.
  std::pair<Policy, double> run() {
    double work = 0;
    for (const Load& load : loads_) work += load.all_tasks() * load.cost(load.steps);
    const double share = work / costs_.machine().workers;
    const double perfect = share + merge_time({});
    double longest = 0;
    for (const Load& load : loads_) longest = std::max(longest, load.cost(load.steps));

    std::pair<Policy, double> best{{}, predict({})};
    for (const double multiple : kShares) {
      if (best.second <= kGoodEnough * perfect || multiple * costs_.machine().pieces_per_worker < 1) break;
      if (multiple * share >= longest) continue;
      for (const bool equal : {true, false}) {
        const Policy policy{multiple * share, equal};
        const double time = predict(policy);
        if (time < best.second) best = {policy, time};
      }
    }
    return best;
  }

 private:
  double predict(const Policy& policy) {
    tasks_.clear();
    double work = 0;
    double longest = 0;
    double longest_hurried = 0;
    const auto add = [&](const Load& load, int32_t steps, int32_t count) {
      if (count == 0) return;
      tasks_.push_back({load.cost(steps), int64_t{load.tasks} * load.alike * count});
      work += load.cost(steps) * load.all_tasks() * count;
      longest = std::max(longest, load.cost(steps));
      longest_hurried = std::max(longest_hurried, load.cost(steps) * load.hurry);
    };
    for (const Load& load : loads_) {
      const Cut pieces = cut(load, policy);
      add(load, pieces.long_steps, pieces.long_count);
      add(load, pieces.short_steps, pieces.short_count);
    }
    // The others cannot help a slow worker with the task that it has begun, but they leave it their
    // bandwidth.
    const MachineModel& machine = costs_.machine();
    const double last_end = predict_makespan(tasks_, machine.workers) + machine.unevenness * longest;
    const double even_end = work / machine.workers;
    const double hurry = longest == 0 ? 1 : longest_hurried / longest;
    return even_end + hurry * (last_end - even_end) + merge_time(policy);
  }

  [[nodiscard]] double merge_time(const Policy& policy) const {
    double partials = 0;
    double queries = 0;
    for (const Load& load : loads_) {
      const int32_t parts = cut(load, policy).parts();
      if (parts == 1 && !merges_anyway_) continue;
      queries += static_cast<double>(load.queries) * load.alike;
      partials += static_cast<double>(parts) * load.queries * load.alike;
    }
    const MachineModel& machine = costs_.machine();
    const bool is_small = std::min<double>(queries, rows_) <= machine.small_merge_rows;
    const double start = is_small ? machine.small_merge_start : machine.merge_start;
    return partials == 0 ? 0 : start + partials * costs_.per_partial() / machine.workers;
  }

  std::vector<Load> loads_;
  int32_t rows_;
  bool merges_anyway_;
  const Costs& costs_;
  std::vector<EqualTasks> tasks_;
};

/// Cuts `keys` at multiples of `unit` from `origin`.
void add_pieces(Splitting& splitting, int32_t tile, Interval keys, int32_t origin, int32_t unit,
                const Cut& pieces) {
  if (pieces.parts() > kMaxCount - std::ssize(splitting.pieces)) {
    throw ValueError(text("the batch needs more than the limit of ", kMaxCount, " work items"));
  }
  for (int32_t split = 0; split < pieces.parts(); ++split) {
    const int32_t end = origin + unit * (split < pieces.long_count ? pieces.long_steps : pieces.short_steps);
    splitting.pieces.push_back({tile, split, Interval{origin, end}.within(keys), 0});
    origin = end;
  }
}

}  // namespace

Splitting split_tiles(const Tiling& tiling, int32_t rows, const Costs& costs,
                      std::optional<ForcedSplits> forced) {
  const MachineModel& machine = costs.machine();
  std::vector<Load> loads;
  loads.reserve(tiling.tiles.size());
  for (const Tile& tile : tiling.tiles) loads.push_back(load_of(tile, rows, costs));
  std::vector<Load> kinds = distinct(loads);
  const double price = bandwidth_price(kinds);
  share_bandwidth(kinds, price, machine);
  share_bandwidth(loads, price, machine);
  const auto [policy, time] = Search(std::move(kinds), rows, std::ssize(tiling.queries) > rows, costs).run();

  Splitting splitting{.pieces = {}, .time = time};
  splitting.pieces.reserve(loads.size());
  for (int32_t index = 0; index < std::ssize(loads); ++index) {
    const Tile& tile = tiling.tiles[index];
    const Load& load = loads[index];
    if (forced && forced->count > load.steps) {
      const auto parts = static_cast<int32_t>(std::min<int64_t>(forced->count, tile.keys.size()));
      add_pieces(splitting, index, tile.keys, tile.keys.begin, 1, Cut::equal(tile.keys.size(), parts));
    } else {
      const Cut pieces = forced ? cut(load, *forced) : cut(load, policy);
      add_pieces(splitting, index, tile.keys, first_step_key(tile, machine), machine.key_step, pieces);
    }
  }
  for (Piece& piece : splitting.pieces) {
    piece.cost = loads[piece.tile].cost(ceil_div(piece.keys.size(), machine.key_step));
  }
  return splitting;
}

Splitting split_at_fixed_keys(const Tiling& tiling, const Forest& forest, const Requests& requests,
                              const Costs& costs) {
  Splitting splitting;
  for (int32_t index = 0; index < std::ssize(tiling.tiles); ++index) {
    const Tile& tile = tiling.tiles[index];
    const Request& request = requests.list[forest.members[forest.nodes[tile.node].members.begin]];
    const int64_t wanted =
        std::max({kShortestFixedPiece, kFixedKeysPerQuery * request.queries,
                  ceil_div<int64_t>(request.length - request.first_key, kMostFixedPieces)});
    const auto size = static_cast<int32_t>(std::bit_ceil<uint64_t>(std::min<int64_t>(wanted, kMaxCount)));
    const int32_t first = tile.keys.begin / size;
    add_pieces(splitting, index, tile.keys, first * size, size,
               {1, ceil_div(tile.keys.end, size) - first, 0, 0});
  }
  for (Piece& piece : splitting.pieces) {
    const TileClass& kind = costs.tile_for(tiling.tiles[piece.tile].queries.size());
    piece.cost = kind.per_task + kind.per_key * piece.keys.size();
  }
  return splitting;
}

}  // namespace cascadekv::planner
