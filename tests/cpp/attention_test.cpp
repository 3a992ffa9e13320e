// Attention on irregular batches: empty rows, stray NaN, windows, masks and the other options.
#include <array>
#include <cmath>
#include <numeric>
#include <tuple>

#include "support/accuracy.h"
#include "support/device_test.h"
#include "support/problem.h"

namespace cascadekv::test {
namespace {

constexpr HeadShape kHeads{8, 2, 64, DType::float16};
constexpr std::array kShares{Share::automatic, Share::always, Share::off};

class Attention : public DeviceTest {
 protected:
  [[nodiscard]] testing::AssertionResult is_accurate(const Problem& problem) const {
    return matches(problem.on(device).run_paged(), problem.oracle(), Bound::per_element(problem.heads.dtype));
  }

  /// In each share mode, whole and in splits.
  void expect_accurate_however_planned(Problem problem) const {
    for (const Share share : kShares) {
      for (const int splits : {1, 2}) {
        problem.scenario.options.share = share;
        problem.scenario.options.num_splits = splits;
        EXPECT_TRUE(is_accurate(problem)) << "share " << static_cast<int>(share) << ", splits " << splits;
      }
    }
  }
};

CASCADEKV_INSTANTIATE(Small, Attention, on_each_family());

TEST_P(Attention, RequestsWithoutKeysAreEmpty) {
  Problem problem = Problem::normal(shared_prefix(0, {0, 3, 0}, 1, 16, random), kHeads, random);
  const Values lse = values_of(select(problem.on(device).run_paged().lse, 1, 0));
  EXPECT_EQ(lse[0], -kInf);
  EXPECT_EQ(lse[2], -kInf);
  expect_accurate_however_planned(problem);
  problem.sinks = random.normal({kHeads.q_heads}, DType::float32);
  expect_accurate_however_planned(problem);
}

TEST_P(Attention, ABatchMayHaveNoWork) {
  const Problem none = Problem::normal(shared_prefix(0, {}, 1, 16, random), kHeads, random).on(device);
  EXPECT_NO_THROW(std::ignore = none.run_paged());
  EXPECT_EQ(Plan(none.scenario.batch(), kHeads, device).describe().work_items, 0);
  EXPECT_TRUE(is_accurate(Problem::normal(shared_prefix(0, {0, 0}, 2, 16, random), kHeads, random)));
}

TEST_P(Attention, NanInUnusedSlotsIsHarmless) {
  for (const int32_t queries : {1, 17}) {
    const Problem problem = Problem::normal(shared_prefix(0, {17}, queries, 16, random), kHeads, random);
    ASSERT_TRUE(std::isnan(get(problem.v, {problem.scenario.tables[0].indices[1], 1})));
    expect_accurate_however_planned(problem);
  }
}

TEST_P(Attention, AVisibleNanSpoilsOnlyItsRequest) {
  const Problem problem = Problem::normal(shared_prefix(32, {9, 9, 9}, 1, 16, random), kHeads, random);
  fill(problem.token(problem.k, problem.scenario.slots()[1][35]), kNan);
  ASSERT_TRUE(std::isnan(problem.oracle()(1, 0).lse));
  expect_accurate_however_planned(problem);
}

TEST_P(Attention, ALongerSharersNanDoesNotReachAShorterOne) {
  Scenario scenario = shared_prefix(32, {0, 0, 5}, 1, 16, random);
  scenario.tables[0].lengths[0] = 20;
  const Problem problem = Problem::normal(scenario, kHeads, random);
  fill(problem.token(problem.k, scenario.slots()[1][20]), kNan);
  fill(problem.token(problem.v, scenario.slots()[1][20]), kNan);
  ASSERT_FALSE(std::isnan(problem.oracle()(0, 0).out[0]));
  expect_accurate_however_planned(problem);
}

TEST_P(Attention, AWindowReachesIntoASharedPrefix) {
  Scenario scenario = shared_prefix(64, {8, 8, 8}, 8, 16, random);
  scenario.options = {.causal = true, .window = 17, .share = Share::always};
  scenario.drop_dead_entries();
  const Problem problem = Problem::normal(scenario, kHeads, random);
  expect_accurate_however_planned(problem);
  fill(problem.q, 0);  // The LSE then counts the keys.
  for (const double lse : values_of(problem.on(device).run_paged().lse)) ASSERT_NEAR(lse, std::log(17), 1e-3);
}

TEST_P(Attention, AGroupMayBeWiderThanAnyTile) {
  const HeadShape heads{2 * int64_t{263}, 2, 64, DType::float16};
  expect_accurate_however_planned(Problem::normal(shared_prefix(16, {3, 9}, 1, 16, random), heads, random));
}

TEST_P(Attention, TheWidestHeads) {
  for (const DType dtype : {DType::float16, DType::float32}) {
    EXPECT_TRUE(
        is_accurate(Problem::normal(shared_prefix(64, {3, 40}, 3, 16, random), {4, 2, 512, dtype}, random)));
  }
}

/// The dtype, the padded dim and the way in which pages are fed choose a CUDA kernel. The prefix is a wide
/// task, and the suffixes are narrow ones.
TEST_P(Attention, ReachesEveryCudaKernel) {
  struct Feed {
    int32_t page_size;
    std::optional<double> softcap{};
    std::optional<DType> kv_dtype{};
  };
  if (device.kind == DeviceKind::vulkan) GTEST_SKIP() << "its shaders are chosen otherwise";
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    for (const int64_t dim : {7, 64, 128, 256}) {
      for (const Feed& feed : {Feed{16}, Feed{16, 2.0}, Feed{5}, Feed{16, {}, DType::float8_e4m3fn}}) {
        Scenario scenario = shared_prefix(400, {3, 40, 150}, 6, feed.page_size, random);
        scenario.options = {
            .causal = true, .share = Share::always, .num_splits = 1, .kv_dtype = feed.kv_dtype};
        Problem problem = Problem::normal(scenario, {4, 1, dim, dtype}, random);
        problem.options.softcap = feed.softcap;
        EXPECT_TRUE(is_accurate(problem)) << name_of(dtype) << ", dim " << dim;
      }
    }
  }
}

TEST_P(Attention, Float32OutputFromHalfInputs) {
  const Problem problem = Problem::normal(shared_prefix(64, {3, 40}, 2, 16, random), kHeads, random);
  EXPECT_TRUE(matches(problem.on(device).run_paged(DType::float32), problem.oracle(),
                      Bound::per_vector(kHeads.dtype, kHeads.head_dim)));
}

/// Truncated weights would take a third of the tolerance from every result, and rarely pass it.
TEST_P(Attention, WeightsAreRoundedWithoutBias) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    for (const int64_t dim : {64, 256}) {
      if (dim > 64 && is_software()) continue;
      const Problem problem = Problem::normal(dense_scenario(512, 16), {4, 1, dim, dtype}, random);
      fill(problem.v, 1);
      const Values out = values_of(problem.on(device).run_paged(DType::float32).out);
      const double mean = std::reduce(out.begin(), out.end()) / static_cast<double>(out.size());
      EXPECT_NEAR(mean, 1, tolerance_of(dtype) / 20) << name_of(dtype) << ", dim " << dim;
    }
  }
}

TEST_P(Attention, DenseCallsTakeABatchAxis) {
  constexpr int32_t kKeys = 150;
  constexpr int32_t kQueries = 5;
  Scenario scenario = dense_scenario(kKeys, kQueries);
  scenario.tables[0].add({1}, kKeys);
  scenario.q_lens.push_back(kQueries);
  scenario.pool_pages = 2;
  scenario.options.causal = true;
  for (const Layout layout : {Layout::nhd, Layout::hnd}) {
    const Problem problem = Problem::normal(scenario, kHeads, random, layout);
    const Problem placed = problem.on(device);
    const Result result = placed.blank_result();
    const Shape shape{2, kQueries, kHeads.q_heads, kHeads.head_dim};
    attention(reshaped(placed.q, shape), placed.k, placed.v,
              {reshaped(result.out, shape), reshaped(result.lse, {2, kQueries, kHeads.q_heads})},
              scenario.options, placed.options);
    EXPECT_TRUE(matches(result, problem.oracle(), Bound::per_vector(kHeads.dtype, kHeads.head_dim)));
  }
}

}  // namespace
}  // namespace cascadekv::test
