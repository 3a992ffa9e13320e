// Properties of the planner, on machines that need not exist.
#include "plan/planner.h"

#include <algorithm>
#include <ctime>
#include <numeric>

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
  return {{"one_worker", {{{4, 10, 50}}, 1, 1, 1, 10, 10, 100}},
          {"multicore", {{{4, 12, 100, true}, {96, 200, 900}}, 16, 32, 1, 60, 30, 2000}},
          {"gpu", {{{64, 3, 1500}, {128, 5, 2000}}, 132, 128, 16, 3000, 1500, 3000}},
          // 0.6 TFLOP/s for each worker.
          {"gpu_small_tiles", {{{16, 14, 500}, {64, 55, 900}}, 432, 64, 16, 1500, 800, 2500}},
          // Overheads are so low that it splits and shares all it can.
          {"eager", {{{1, 50, 1}, {7, 60, 1}}, 1000, 6, 3, 1e6, 1e6, 0}}};
}

/// Request i has the first i + 1 pages of one chain, and then a page of its own.
Scenario staircase(int32_t depth) {
  Scenario scenario;
  Table& table = scenario.tables.emplace_back(Table{.page_size = 2});
  for (const int32_t step : Random("staircase").permutation(depth)) {
    Integers pages(step + 2, depth + step);
    std::iota(pages.begin(), pages.end() - 1, 0);
    table.add(pages, 2 * step + 3);
  }
  scenario.q_lens.assign(depth, 1);
  scenario.pool_pages = 2 * depth;
  return scenario;
}

class Planner : public testing::TestWithParam<Machine> {
 protected:
  static Planned plan(const Scenario& scenario, const Heads& heads = kHeads) {
    return make_plan(scenario.batch(), scenario.options, heads, GetParam().model);
  }

  static void expect_sound(const Scenario& scenario, const Heads& heads = kHeads) {
    const Planned planned = plan(scenario, heads);
    const int32_t rows = std::accumulate(scenario.q_lens.begin(), scenario.q_lens.end(), 0);
    ASSERT_EQ(planned.demands.rows, rows);
    EXPECT_TRUE(covers_visible_keys(planned.schedule, scenario));
    EXPECT_TRUE(reads_only_live_slots(planned, scenario));
    EXPECT_TRUE(writes_everything_once(planned.schedule, rows));
    EXPECT_TRUE(enumerates_tasks_once(planned.schedule, heads, GetParam().model));
    EXPECT_LE(planned.description.bytes_read, planned.description.bytes_read_unshared);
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
  Scenario scenario = staircase(kDepth);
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
  EXPECT_LT(time_to_plan(staircase(600)) / time_to_plan(staircase(150)), kLimit);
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
