// Properties of the planner, on machines that need not exist.
#include "plan/planner.h"

#include <algorithm>
#include <ctime>
#include <numeric>

#include "plan/costs.h"
#include "support/schedule_checks.h"

namespace cascadekv::test {
namespace {

using planner::make_plan;
using planner::Planned;

constexpr int kSeeds = 300;
constexpr Heads kHeads{8, 2, 128, 128, DType::float16, DType::float16};
constexpr int64_t kTokenBytes = int64_t{2} * 2 * 128 * 2;  // K and V, in kHeads.

struct Machine {
  const char* name;
  MachineModel model;

  friend std::ostream& operator<<(std::ostream& stream, const Machine& self) { return stream << self.name; }
};

std::vector<Machine> machines() {
  const auto model = [](std::vector<TileClass> tiles, int32_t workers, int32_t key_step,
                        int32_t key_alignment, double bytes_per_ns, double partial_bytes_per_ns,
                        double merge_start) {
    return MachineModel{.tiles = std::move(tiles),
                        .workers = workers,
                        .key_step = key_step,
                        .key_alignment = key_alignment,
                        .bytes_per_ns = bytes_per_ns,
                        .partial_bytes_per_ns = partial_bytes_per_ns,
                        .merge_start = merge_start,
                        .interleaves = true,
                        .short_item_rows = 16,
                        .short_item_keys = key_step / 2};
  };
  return {{"one_worker", model({{4, 10, 50}}, 1, 1, 1, 10, 10, 100)},
          {"multicore", model({{4, 12, 100, true}, {96, 200, 900}}, 16, 32, 1, 60, 30, 2000)},
          {"gpu", model({{64, 3, 1500}, {128, 5, 2000}}, 132, 128, 16, 3000, 1500, 3000)},
          // 0.6 TFLOP/s for each worker.
          {"gpu_small_tiles", model({{16, 14, 500}, {64, 55, 900}}, 432, 64, 16, 1500, 800, 2500)},
          // Overheads are so low that it splits and shares all it can.
          {"eager", model({{1, 50, 1}, {7, 60, 1}}, 1000, 6, 3, 1e6, 1e6, 0)}};
}

/// Request i has the first i + 1 pages of one chain, and then a page of its own.
Scenario comb(int32_t depth, int32_t page_size = 2) {
  Scenario scenario;
  Table& table = scenario.tables.emplace_back(Table{.page_size = page_size});
  for (const int32_t step : Random("comb").permutation(depth)) {
    Integers pages(step + 2, depth + step);
    std::iota(pages.begin(), pages.end() - 1, 0);
    table.add(pages, page_size * (step + 1) + 1);
  }
  scenario.q_lens.assign(depth, 1);
  scenario.pool_pages = 2 * depth;
  return scenario;
}

/// Page lists that differ and agree again at random, under a window that starts somewhere else in each.
Scenario random_tangle(Random& random) {
  const int32_t page_size = random.pick({1, 4, 16});
  const int32_t most_pages = random.pick({6, 40, 100});
  const double chance_to_differ = random.pick({0.0, 0.02, 0.3});
  Scenario scenario;
  Table& table = scenario.tables.emplace_back(Table{.page_size = page_size});
  for (int32_t requests = random.between(2, 40); requests > 0; --requests) {
    const int32_t length = random.between(most_pages * page_size / 2, most_pages * page_size);
    Integers pages(ceil_div(length, page_size));
    for (int32_t entry = 0; entry < std::ssize(pages); ++entry) {
      pages[entry] = entry + (random.chance(chance_to_differ) ? random.pick({1, most_pages}) : 0);
    }
    table.add(pages, length);
    scenario.q_lens.push_back(random.pick({1, 1, 1, 0, 3, 20}));
  }
  scenario.pool_pages = 2 * most_pages;
  scenario.options.causal = random.chance(0.5);
  scenario.options.window = random.between(1, most_pages * page_size);
  scenario.options.share = random.pick({Share::automatic, Share::always});
  if (random.chance(0.5)) scenario.drop_dead_entries();
  return scenario;
}

/// The batch and nothing to spare.
Capacity capacity_of(const Scenario& scenario) {
  Capacity capacity{std::ssize(scenario.q_lens), std::reduce(scenario.q_lens.begin(), scenario.q_lens.end()),
                    0};
  for (const Table& table : scenario.tables) {
    for (const int32_t length : table.lengths) capacity.table_entries += ceil_div(length, table.page_size);
  }
  return capacity;
}

class Planner : public testing::TestWithParam<Machine> {
 protected:
  static Planned plan(const Scenario& scenario, const Heads& heads = kHeads,
                      const MachineModel& machine = GetParam().model) {
    return make_plan(scenario.batch(), scenario.options, heads, machine);
  }

  static void expect_sound(const Scenario& scenario, const Heads& heads = kHeads,
                           const MachineModel& machine = GetParam().model) {
    const Planned planned = plan(scenario, heads, machine);
    const int32_t rows = std::accumulate(scenario.q_lens.begin(), scenario.q_lens.end(), 0);
    ASSERT_EQ(planned.demands.rows, rows);
    ASSERT_TRUE(keeps_items_within_limits(planned.schedule, machine));
    EXPECT_TRUE(covers_visible_keys(planned.schedule, scenario));
    EXPECT_TRUE(names_requests_and_positions(planned.schedule, scenario));
    EXPECT_TRUE(isolates_requests(planned.schedule, scenario));
    EXPECT_TRUE(reads_only_live_slots(planned, scenario));
    EXPECT_TRUE(writes_everything_once(planned.schedule, rows));
    EXPECT_TRUE(enumerates_tasks_once(planned.schedule, heads, machine));
    EXPECT_LE(planned.description.bytes_read, planned.description.bytes_read_unshared);
    EXPECT_TRUE(!planned.room || planned.schedule.size().fits_in(*planned.room));
  }

  /// The bound on an automatic plan for a table: four for each row, and three times what fills the device.
  static double most_states(int32_t rows, const Heads& heads) {
    return 4.0 * rows + 3 * planner::Costs(GetParam().model, heads).states_to_fill_device(rows);
  }

  template <typename Check>
  static void for_each_seed(Check check) {
    for (int seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed);
      Random random(GetParam().name + std::to_string(seed));
      check(random);
    }
  }

  /// The larger groups are wider than any tile, and not a multiple of one.
  static Heads random_heads(Random& random) {
    const int32_t kv_heads = random.pick({1, 2, 3});
    return {
        kv_heads * random.pick({1, 1, 4, 7, 8, 71, 131}), kv_heads, 128, 128, DType::float16, DType::float16};
  }

  /// The least processor time of several tries, which other processes hardly disturb.
  static double time_to_plan(const Scenario& scenario) {
    double least = kInf;
    for (int attempt = 0; attempt < 5; ++attempt) {
      const std::clock_t start = std::clock();
      std::clock_t spent = 0;
      double plans = 0;
      for (; spent < CLOCKS_PER_SEC / 100; spent = std::clock() - start, ++plans) plan(scenario);
      least = std::min(least, static_cast<double>(spent) / plans);
    }
    return least;
  }
};

INSTANTIATE_TEST_SUITE_P(Model, Planner, testing::ValuesIn(machines()), testing::PrintToStringParamName());

TEST_P(Planner, RandomForestsGiveSoundSchedules) {
  for_each_seed([](Random& random) {
    const Heads heads = random_heads(random);
    expect_sound(random_forest(random), heads);
  });
}

TEST_P(Planner, RandomLevelsGiveSoundSchedules) {
  for_each_seed([](Random& random) {
    const Heads heads = random_heads(random);
    expect_sound(random_levels(random), heads);
  });
}

TEST_P(Planner, RandomTanglesGiveSoundSchedules) {
  for_each_seed([](Random& random) {
    const Heads heads = random_heads(random);
    expect_sound(random_tangle(random), heads);
  });
}

// With the tightest capacity, this also shows that a batch is never refused for want of room.
TEST_P(Planner, NoOptionLiftsTheLimitOnAnItemsKeys) {
  for_each_seed([](Random& random) {
    Heads heads = random_heads(random);
    Scenario scenario = random.pick({random_forest, random_levels, random_tangle})(random);
    scenario.options.batch_invariant = heads.is_invariant = random.chance(0.3);
    if (random.chance(0.05)) scenario.options.num_splits = 100;
    if (random.chance(0.6)) scenario.options.capacity = capacity_of(scenario);
    MachineModel machine = GetParam().model;
    machine.invariant_tile_rows = machine.widest_tile();
    machine.invariant_request_rows = random.pick({0, machine.widest_tile() / 4, machine.widest_tile()});
    if (random.chance(0.8)) machine.max_item_keys = std::max(machine.key_step, random.between(20, 300));
    expect_sound(scenario, heads, machine);
  });
}

TEST_P(Planner, ALongPrefillIsCutOnlyForAMachineWithALimit) {
  constexpr int32_t kKeys = 1 << 19;
  Scenario scenario = dense_scenario(kKeys, 2048);
  scenario.options.num_splits = 1;
  MachineModel limited = GetParam().model;
  limited.max_item_keys = limited.key_step * 512;
  for (const bool has_capacity : {false, true}) {
    if (has_capacity) scenario.options.capacity = capacity_of(scenario);
    EXPECT_EQ(plan(scenario).description.partial_states, 0);
    const Planned planned = plan(scenario, kHeads, limited);
    EXPECT_TRUE(keeps_items_within_limits(planned.schedule, limited));
    EXPECT_EQ(planned.description.nodes.at(0).splits, ceil_div(kKeys, limited.max_item_keys));
  }
}

TEST_P(Planner, StaggeredWindowsKeepTheirSharingWithFewPartialStates) {
  constexpr int32_t kRequests = 256;
  constexpr int32_t kPrefix = 8192;
  Random random("staggered");
  Integers suffixes(kRequests);
  std::ranges::generate(suffixes, [suffix = 0]() mutable { return suffix += 2; });
  Scenario scenario = shared_prefix(kPrefix, suffixes, 1, 16, random);
  scenario.options.window = kPrefix;
  scenario.options.num_splits = 1;
  scenario.drop_dead_entries();
  const int64_t private_tokens = std::reduce(suffixes.begin(), suffixes.end());
  const Heads heads{2, 2, 128, 128, DType::float16, DType::float16};
  for (const Share share : {Share::automatic, Share::always}) {
    scenario.options.share = share;
    const Description description = plan(scenario, heads).description;
    EXPECT_LE(description.partial_states, 5 * kRequests);
    // Unshared, the prefix is read nearly 256 times. Narrow tiles gain less from sharing.
    const int64_t tiles = ceil_div(kRequests, GetParam().model.widest_tile());
    EXPECT_LT(description.bytes_read, ((3 + tiles / 4) * kPrefix + private_tokens) * kTokenBytes);
    expect_sound(scenario, heads);
  }
}

TEST_P(Planner, AutomaticPlansHaveFewPartialStates) {
  for_each_seed([](Random& random) {
    const Heads heads = random_heads(random);
    Scenario scenario = random.pick({random_forest, random_tangle})(random);
    scenario.options.share = Share::automatic;
    scenario.options.num_splits.reset();
    const Planned planned = plan(scenario, heads);
    EXPECT_LE(planned.description.partial_states, most_states(planned.demands.rows, heads));
  });
}

TEST_P(Planner, ADeepCombIsSharedWithFewPartialStates) {
  constexpr int32_t kDepth = 2000;
  const Heads heads{8, 8, 128, 128, DType::float16, DType::float16};
  for (const int32_t page_size : {16, 1024}) {
    Scenario scenario = comb(kDepth, page_size);
    for (const int32_t window : {kMaxCount, kDepth * page_size / 2}) {
      scenario.options.window = window;
      const Description description = plan(scenario, heads).description;
      EXPECT_LE(description.partial_states, most_states(kDepth, heads));
      EXPECT_LT(description.bytes_read, description.bytes_read_unshared / 4);
    }
  }
}

// Partial states that cost nothing make every node worth keeping, so that small batches reach the bound too.
TEST_P(Planner, SchedulesHeldToTheBoundAreSound) {
  MachineModel machine = GetParam().model;
  machine.workers = 1;
  machine.partial_bytes_per_ns = 1e9;
  for (TileClass& tile : machine.tiles) tile.per_task = 0;
  for (const int32_t depth : {30, 150, 400}) {
    Scenario scenario = comb(depth);
    for (const int32_t window : {kMaxCount, depth}) {
      scenario.options.window = window;
      expect_sound(scenario, kHeads, machine);
    }
  }
  for_each_seed([&](Random& random) {
    const Heads heads = random_heads(random);
    Scenario scenario = random.pick({random_forest, random_tangle})(random);
    scenario.options.share = Share::automatic;
    expect_sound(scenario, heads, machine);
  });
}

TEST_P(Planner, ADividedForestHoldsTheSameKeys) {
  for_each_seed([](Random& random) {
    Scenario scenario = random.pick({random_forest, random_tangle})(random);
    scenario.options.share = Share::always;
    const planner::Forest forest = planner::make_forest(scenario.batch(), scenario.options);
    const planner::Forest divided = planner::divide_forest(forest, random.between(1, 12)).forest;
    const Planned planned = planner::schedule_forest(divided, Share::always, {}, kHeads, GetParam().model);
    EXPECT_TRUE(covers_visible_keys(planned.schedule, scenario));
    EXPECT_TRUE(isolates_requests(planned.schedule, scenario));
    EXPECT_TRUE(reads_only_live_slots(planned, scenario));
  });
}

TEST_P(Planner, CostsFollowTheWidthsOfKAndV) {
  const Heads latent{8, 2, 576, 64, DType::float16, DType::float16};
  const planner::Costs usual(GetParam().model, kHeads);
  const planner::Costs unequal(GetParam().model, latent);
  EXPECT_DOUBLE_EQ(unequal.per_fetch() / usual.per_fetch(), (576.0 + 64) / (128 + 128));
  EXPECT_DOUBLE_EQ(unequal.per_partial() / usual.per_partial(), (64.0 + 1) / (128 + 1));
  EXPECT_EQ(plan(dense_scenario(100, 1), latent).description.bytes_read, 100 * 2 * (576 + 64) * 2);
}

TEST_P(Planner, AlwaysReadsEachDistinctTokenOnce) {
  for_each_seed([](Random& random) {
    Scenario scenario = random_plain_forest(random);
    const Integers& lengths = scenario.tables[0].lengths;
    const int64_t all_tokens = std::accumulate(lengths.begin(), lengths.end(), 0);
    scenario.options.share = Share::always;
    const Description shared = plan(scenario).description;
    EXPECT_EQ(shared.bytes_read, std::ranges::count(scenario.seen_slots(), true) * kTokenBytes);
    EXPECT_EQ(shared.bytes_read_unshared, all_tokens * kTokenBytes);
    scenario.options.share = Share::off;
    EXPECT_EQ(plan(scenario).description.bytes_read, all_tokens * kTokenBytes);
  });
}

TEST_P(Planner, AutomaticSharesALongPrefixOfALargeBatch) {
  Random random("long prefix");
  Scenario scenario = shared_prefix(8192, Integers(64, 100), 1, 16, random);
  const Heads heads{2, 2, 128, 128, DType::float16, DType::float16};
  EXPECT_EQ(plan(scenario, heads).description.bytes_read, (8192 + 64 * 100) * kTokenBytes);
  expect_sound(scenario, heads);
}

TEST_P(Planner, NumSplitsIsMetUnlessKeysRunOut) {
  for (const int32_t keys : {1, 5, 129, 4000}) {
    for (const int32_t splits : {1, 2, 3, 8, 200}) {
      Scenario scenario = dense_scenario(keys, 1);
      scenario.options.num_splits = splits;
      EXPECT_EQ(plan(scenario).description.nodes.at(0).splits, std::min(keys, splits));
      expect_sound(scenario);
    }
  }
}

TEST_P(Planner, FindsATreeOverAThousandDeep) {
  constexpr int32_t kDepth = 1200;
  Scenario scenario = comb(kDepth);
  for (const Share share : {Share::automatic, Share::always}) {
    scenario.options.share = share;
    expect_sound(scenario);
  }
  const Description description = plan(scenario).description;
  Integers depths;
  for (const NodeDescription& node : description.nodes) {
    depths.push_back(node.parent < 0 ? 1 : depths.at(node.parent) + 1);
  }
  EXPECT_EQ(std::ranges::max(depths), kDepth);
  EXPECT_EQ(description.bytes_read, kTokenBytes * 3 * kDepth);
}

// Each table grows 16 times. Quadratic work would grow 256 times; the limit leaves room for caches and sorts.
TEST_P(Planner, TimeGrowsAboutLinearlyWithTheTable) {
  constexpr double kLimit = 64;
  Random random("growth");
  const auto wide = [&](int32_t requests) {
    Integers suffixes(requests);
    for (int32_t& suffix : suffixes) suffix = random.between(1, 300);
    return time_to_plan(shared_prefix(256, suffixes, 1, 16, random));
  };
  const auto tall = [&](int32_t prefix) {
    return time_to_plan(shared_prefix(prefix, Integers(32, 20), 1, 16, random));
  };
  EXPECT_LT(wide(8000) / wide(500), kLimit);
  EXPECT_LT(tall(1 << 18) / tall(1 << 14), kLimit);
  EXPECT_LT(time_to_plan(comb(600)) / time_to_plan(comb(150)), kLimit);
}

// The example of docs/architecture.md.
TEST(PlannerStages, ATableBecomesAForestAndThenASchedule) {
  Scenario scenario;
  scenario.tables = {{16, {0, 4, 8, 11}, {7, 2, 5, 9, 7, 2, 5, 4, 7, 2, 8}, {60, 50, 40}, {1, 1, 1}}};
  scenario.q_lens = {1, 1, 1};
  const planner::Forest forest = planner::make_forest(scenario.batch(), {});
  std::vector<Integers> nodes;
  nodes.reserve(forest.nodes.size());
  for (const planner::Node& node : forest.nodes) {
    nodes.push_back({node.parent, node.keys.begin, node.keys.end, node.queries});
  }
  EXPECT_EQ(nodes, (std::vector<Integers>{
                       {-1, 0, 32, 3}, {0, 32, 48, 2}, {1, 48, 60, 1}, {1, 48, 50, 1}, {0, 32, 40, 1}}));

  // A key costs a tile 1, and a segment about 20.
  const MachineModel machine{.tiles = {{4, 1, 20}}, .bytes_per_ns = 1e9, .partial_bytes_per_ns = 1e9};
  const Heads heads{1, 1, 64, 64, DType::float16, DType::float16};
  const Schedule schedule = planner::schedule_forest(forest, Share::automatic, {}, heads, machine).schedule;
  std::vector<Integers> items;  // The first page, the key count, and then each query's row and slot.
  for (const WorkItem& item : schedule.items) {
    items.push_back({schedule.pages[item.first_page], item.key_end - item.key_begin});
    for (const TileQuery& query : std::span(schedule.queries).subspan(item.first_query, item.queries)) {
      items.back().insert(items.back().end(), {query.row, query.first_slot + item.split});
    }
  }
  EXPECT_EQ(items,
            (std::vector<Integers>{{7, 32, 0, 0, 1, 2, 2, 4}, {5, 28, 0, 1}, {5, 18, 1, 3}, {8, 8, 2, 5}}));
}

/// A compute-bound prefix under memory-bound leaves, on 8 workers.
TEST(PlannerOrder, SpreadsBothKindsOfWorkAndLeavesShortItemsLast) {
  Random random("order");
  Integers suffixes(200, 256);
  suffixes.resize(256, 16);
  const Scenario scenario = shared_prefix(1024, suffixes, 1, 16, random);
  const MachineModel machine{.tiles = {{16, 7, 400}, {128, 13, 3000}},
                             .workers = 8,
                             .key_step = 128,
                             .bytes_per_ns = 200,
                             .partial_bytes_per_ns = 200,
                             .interleaves = true,
                             .short_item_rows = 16,
                             .short_item_keys = 64};
  const Schedule schedule = make_plan(scenario.batch(), {.share = Share::always}, kHeads, machine).schedule;
  EXPECT_EQ(schedule.short_items.count, 56);
  EXPECT_EQ(schedule.short_items.early, 42);
  const auto is_wide = [](const WorkItem& item) { return item.queries > 1; };
  EXPECT_TRUE(is_wide(schedule.items.front()));
  EXPECT_TRUE(std::ranges::any_of(std::span(schedule.items).subspan(100), is_wide));
}

TEST(PlannerOrder, ShortItemsStartEarlyOnlyWhereTheOthersHaveSlack) {
  Random random("slack");
  const Scenario scenario = shared_prefix(1024, Integers(256, 16), 1, 16, random);
  const auto early_in = [&](int32_t waves) {
    const int32_t long_tasks = 256 * kHeads.q_heads / 128;
    const MachineModel machine{.tiles = {{16, 7, 400}, {128, 13, 3000}},
                               .workers = long_tasks / waves,
                               .key_step = 128,
                               .bytes_per_ns = 2000,
                               .short_item_rows = 16,
                               .short_item_keys = 64};
    const PlanOptions options{.share = Share::always, .num_splits = 1};
    return make_plan(scenario.batch(), options, kHeads, machine).schedule.short_items.early;
  };
  EXPECT_EQ(early_in(1), 0);
  EXPECT_EQ(early_in(2), 64);
  EXPECT_EQ(early_in(4), 160);
}

TEST(PlannerOrder, CausalTilesFormOneBandUntilTheCheapestEvenOutTheEnd) {
  Scenario scenario = dense_scenario(4096, 4096);
  const MachineModel machine{.tiles = {{128, 12, 3000}},
                             .workers = 8,
                             .key_step = 128,
                             .bytes_per_ns = 2000,
                             .partial_bytes_per_ns = 100};
  const Schedule schedule =
      make_plan(scenario.batch(), {.causal = true, .num_splits = 1}, kHeads, machine).schedule;
  const int32_t band = schedule.items.front().band_size;
  EXPECT_GT(band, schedule.size().items / 2);
  EXPECT_LT(band, schedule.size().items);
  EXPECT_EQ(schedule.items.back().key_end, machine.key_step);
}

TEST(PlannerSharing, PrefillChunksLeaveThePrefixToTheDecodes) {
  Random random("chunks");
  Scenario scenario = shared_prefix(2048, Integers(32, 1024), 1, 16, random);
  scenario.q_lens.at(5) = scenario.q_lens.at(31) = 1000;
  const MachineModel machine{.tiles = {{32, 7, 400}, {128, 12, 3000}},
                             .workers = 8,
                             .key_step = 128,
                             .bytes_per_ns = 200,
                             .partial_bytes_per_ns = 100};
  const Planned planned = make_plan(scenario.batch(), {.causal = true}, kHeads, machine);
  EXPECT_LT(planned.description.partial_states, 200);
  EXPECT_LT(planned.description.bytes_read, planned.description.bytes_read_unshared / 2);
}

/// Two requests in pages of 16, as a table or as one explicit level, for a test to spoil.
class PlannerRefusal : public testing::TestWithParam<bool> {
 protected:
  template <typename Spoil>
  static testing::AssertionResult refuses(std::string_view named, const Spoil& spoil) {
    for (const Share share : {Share::automatic, Share::always, Share::off}) {
      Scenario scenario;
      scenario.tables = {{16, {0, 2, 4}, {0, 1, 0, 2}, {32, 20}, {1, 1}}};
      scenario.has_levels = GetParam();
      scenario.q_lens = {1, 1};
      scenario.options.share = share;
      make_plan(scenario.batch(), scenario.options, kHeads, machines()[0].model);
      spoil(scenario);
      try {
        make_plan(scenario.batch(), scenario.options, kHeads, machines()[0].model);
        return testing::AssertionFailure() << "it was planned";
      } catch (const ValueError& error) {
        if (std::string_view(error.what()).find(named) != std::string_view::npos) continue;
        return testing::AssertionFailure() << "'" << error.what() << "' does not name " << named;
      }
    }
    return testing::AssertionSuccess();
  }
};

INSTANTIATE_TEST_SUITE_P(Form, PlannerRefusal, testing::Bool(),
                         [](const auto& test) { return test.param ? "levels" : "table"; });

TEST_P(PlannerRefusal, BadTables) {
  EXPECT_TRUE(refuses("lengths[0]", [](Scenario& bad) { bad.tables[0].lengths[0] = 33; }));
  EXPECT_TRUE(refuses("lengths[1]", [](Scenario& bad) { bad.tables[0].lengths[1] = -1; }));
  EXPECT_TRUE(refuses("page id -1", [](Scenario& bad) { bad.tables[0].indices[3] = -1; }));
  EXPECT_TRUE(refuses("page id -1", [](Scenario& bad) { bad.tables[0].indices = {-1, 1, -1, 2}; }));
  EXPECT_TRUE(refuses("indptr", [](Scenario& bad) { bad.tables[0].indptr = {0, 4, 2}; }));
  EXPECT_TRUE(refuses("indptr", [](Scenario& bad) { bad.tables[0].indptr = {-1, 2, 4}; }));
  EXPECT_TRUE(refuses("indptr", [](Scenario& bad) { bad.tables[0].indptr = {0, 2, 5}; }));
  EXPECT_TRUE(refuses("indptr", [](Scenario& bad) { bad.tables[0].indptr.clear(); }));
  EXPECT_TRUE(refuses("page_size", [](Scenario& bad) { bad.tables[0].page_size = 0; }));
}

TEST_P(PlannerRefusal, BadQueriesAndOptions) {
  EXPECT_TRUE(refuses("q_lens", [](Scenario& bad) { bad.q_lens = {1}; }));
  EXPECT_TRUE(refuses("q_lens", [](Scenario& bad) { bad.q_lens = {1, -1}; }));
  EXPECT_TRUE(refuses("q_lens", [](Scenario& bad) { bad.q_lens = {INT32_MAX, INT32_MAX}; }));
  EXPECT_TRUE(refuses("window", [](Scenario& bad) { bad.options.window = 0; }));
  EXPECT_TRUE(refuses("num_splits", [](Scenario& bad) { bad.options.num_splits = 0; }));
}

TEST_P(PlannerRefusal, BadLevels) {
  const auto below = [](const Table& level) {
    return [level](Scenario& bad) {
      bad.has_levels = true;
      bad.tables.push_back(level);
    };
  };
  EXPECT_TRUE(refuses("page_size", below({8, {0, 1}, {3}, {5}, {2}})));
  EXPECT_TRUE(refuses("3 requests", below({16, {0, 1}, {3}, {5}, {3}})));
  EXPECT_TRUE(refuses("requests", below({16, {0, 1}, {3}, {5}, {1, 1}})));
  EXPECT_TRUE(refuses("requests", below({16, {0, 1, 2}, {3, 4}, {5, 5}, {3, -1}})));
  EXPECT_TRUE(refuses("level", [](Scenario& bad) {
    bad.has_levels = true;
    bad.tables.clear();
  }));
}

}  // namespace
}  // namespace cascadekv::test
