// A Plan over several runs and updates.
#include <future>

#include "support/accuracy.h"
#include "support/device_test.h"
#include "support/problem.h"

namespace cascadekv::test {
namespace {

constexpr HeadShape kHeads{4, 2, 128, DType::float16};
constexpr PlanOptions kOptions{.causal = true, .share = Share::always};

class Plans : public DeviceTest {
 protected:
  Problem make_problem(int32_t prefix, const Integers& suffixes, int32_t queries) {
    Scenario scenario = shared_prefix(prefix, suffixes, queries, 16, random);
    scenario.options = kOptions;
    return Problem::normal(scenario, kHeads, random);
  }

  static Result run(Plan& plan, const Problem& placed) {
    Result result = placed.blank_result();
    plan.run(placed.q, placed.k, placed.v, result.output());
    return result;
  }

  static testing::AssertionResult is_accurate(const Result& result, const Problem& problem) {
    return matches(result, problem.oracle(), Bound::per_vector(kHeads.dtype, kHeads.head_dim));
  }
};

CASCADEKV_INSTANTIATE(Small, Plans, on_each_family());

TEST_P(Plans, ServeManyLayersAndRepeatTheirBits) {
  const Problem first = make_problem(1024, {5, 300, 17, 64}, 2);
  const Problem second = Problem::normal(first.scenario, kHeads, random);
  Plan plan(first.scenario.batch(), kHeads, device, kOptions);
  const Result before = run(plan, first.on(device));
  EXPECT_TRUE(is_accurate(before, first));
  EXPECT_TRUE(is_accurate(run(plan, second.on(device)), second));
  const Result after = run(plan, first.on(device));
  EXPECT_TRUE(same_bits(before.out, after.out));
  EXPECT_TRUE(same_bits(before.lse, after.lse));
}

TEST_P(Plans, UpdatesGrowAndShrinkWithoutWaiting) {
  const std::vector steps{make_problem(32, {1, 2}, 1),  make_problem(512, Integers(20, 33), 4),
                          make_problem(0, {}, 1),       make_problem(0, {0, 700}, 1),
                          make_problem(64, {150}, 150), make_problem(32, {2, 3}, 1)};
  std::vector<Problem> placed;
  std::vector<Result> results;
  placed.reserve(steps.size());
  results.reserve(steps.size());
  for (const Problem& step : steps) results.push_back(placed.emplace_back(step.on(device)).blank_result());

  // Nothing is copied in this loop, so on a GPU an update may come while the run before it is queued.
  Plan plan(steps.back().scenario.batch(), kHeads, device, kOptions);
  for (size_t step = 0; step < steps.size(); ++step) {
    plan.update(steps[step].scenario.batch());
    plan.run(placed[step].q, placed[step].k, placed[step].v, results[step].output());
  }
  for (size_t step = 0; step < steps.size(); ++step) {
    EXPECT_TRUE(is_accurate(results[step], steps[step])) << "step " << step;
  }
}

TEST_P(Plans, QueuedUpdatesReadAPaddedBlockTableOnTheDevice) {
  constexpr int64_t kColumns = 12;
  constexpr double kJunk = 0x1p40;
  const Problem problem = make_problem(64, {5, 70, 17}, 2);
  const Table& table = problem.scenario.tables[0];
  const int64_t requests = std::ssize(table.lengths);
  Values pages(requests * kColumns, kJunk);
  for (int64_t request = 0; request < requests; ++request) {
    std::copy(table.indices.begin() + table.indptr[request],
              table.indices.begin() + table.indptr[request + 1], pages.begin() + request * kColumns);
  }
  const Buffer padded = array_of(pages, {requests, kColumns}, DType::int64, device);
  const Buffer lengths =
      array_of({table.lengths.begin(), table.lengths.end()}, {requests}, DType::int32, device);
  PlanOptions options = kOptions;
  options.capacity = {.requests = requests, .rows = 2 * requests, .table_entries = requests * kColumns};
  Plan plan(make_problem(16, {1}, 1).scenario.batch(), kHeads, device, options);
  const auto queue = [&] {
    plan.queue_update(padded.slice(1, 0, kColumns - 1), lengths, problem.scenario.q_lens);
  };
  if (device.kind == DeviceKind::vulkan) {
    EXPECT_THROW(queue(), ValueError);
    return;
  }
  queue();
  EXPECT_TRUE(is_accurate(run(plan, problem.on(device)), problem));
}

TEST_P(Plans, TakeCallsFromSeveralThreads) {
  const Problem problem = make_problem(256, {5, 40, 17}, 3);
  const Problem placed = problem.on(device);
  const Batch batch = problem.scenario.batch();
  Plan shared(batch, kHeads, device, kOptions);
  const Result alone = run(shared, placed);
  const auto repeats_the_bits = [&] {
    bool is_same = true;
    for (int round = 0; round < 10; ++round) {
      Plan own(batch, kHeads, device, kOptions);
      shared.update(batch);
      is_same &= same_bits(run(shared, placed).out, alone.out) && same_bits(run(own, placed).out, alone.out);
    }
    return is_same;
  };
  std::array<std::future<bool>, 3> threads;
  for (auto& thread : threads) thread = std::async(std::launch::async, repeats_the_bits);
  for (auto& thread : threads) EXPECT_TRUE(thread.get());
  EXPECT_TRUE(is_accurate(alone, problem));
}

TEST_P(Plans, OwnTheirTablesAndSurviveARefusedUpdate) {
  const Problem problem = make_problem(64, {5, 20}, 1);
  Scenario spoiled = problem.scenario;
  Plan plan(spoiled.batch(), kHeads, device, kOptions);
  for (int32_t& page : spoiled.tables[0].indices) page = -1;
  EXPECT_THROW(plan.update(spoiled.batch()), ValueError);
  EXPECT_TRUE(is_accurate(run(plan, problem.on(device)), problem));
}

TEST_P(Plans, DescribeTheCurrentBatch) {
  Plan plan(make_problem(16, {1}, 1).scenario.batch(), kHeads, device, kOptions);
  plan.update(make_problem(64, {5, 20, 7}, 1).scenario.batch());
  const Description description = plan.describe();
  const int64_t token_bytes = 2 * kHeads.kv_heads * kHeads.head_dim * size_of(kHeads.dtype);
  ASSERT_EQ(description.nodes.size(), 4);
  EXPECT_EQ(description.nodes[0].tokens, 64);
  EXPECT_EQ(description.nodes[0].requests, 3);
  EXPECT_EQ(description.bytes_read, (64 + 32) * token_bytes);
  EXPECT_EQ(description.bytes_read_unshared, (3 * 64 + 32) * token_bytes);
}

}  // namespace
}  // namespace cascadekv::test
