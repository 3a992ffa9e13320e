// Attention on irregular batches: empty rows, stray NaN, windows, masks and the other options.
#include <array>
#include <cmath>
#include <numeric>
#include <tuple>

#include "contract/text.h"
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

/// The options that lead to one variant of the Hopper kernel.
struct HopperVariant {
  std::string_view name;
  int32_t page_size = 16;
  std::optional<DType> kv_dtype{};
  std::optional<double> softcap{};
  std::optional<DType> mask_dtype{};
  bool has_alibi = false;
  bool has_capacity = false;
};

const std::array kHopperVariants{
    HopperVariant{.name = "tma+short"},
    HopperVariant{.name = "tma", .has_capacity = true},
    HopperVariant{.name = "tma+softcap", .softcap = 2},
    HopperVariant{.name = "tma+mask", .mask_dtype = DType::boolean},
    HopperVariant{.name = "tma+bias", .mask_dtype = DType::float32},
    HopperVariant{.name = "tma+all", .softcap = 2, .mask_dtype = DType::boolean},
    HopperVariant{.name = "tma+all", .softcap = 2, .mask_dtype = DType::float32},
    HopperVariant{.name = "gather", .page_size = 5},
    HopperVariant{.name = "gather+all", .page_size = 5, .softcap = 2},
    HopperVariant{.name = "tma+all", .has_alibi = true},
    HopperVariant{.name = "float8", .kv_dtype = DType::float8_e4m3fn},
    HopperVariant{.name = "float8+all", .page_size = 5, .kv_dtype = DType::float8_e4m3fn},
    HopperVariant{.name = "float8+all", .kv_dtype = DType::float8_e4m3fn, .softcap = 2},
};

/// The prefix is a wide task, and the suffixes are narrow ones.
Problem problem_for(const HopperVariant& variant, const HeadShape& heads, Random& random) {
  Scenario scenario = shared_prefix(400, {3, 40, 150}, 6, variant.page_size, random);
  scenario.options = {.causal = true, .share = Share::always, .num_splits = 1, .kv_dtype = variant.kv_dtype};
  if (variant.has_capacity) scenario.options.capacity = Capacity{4, 32, 256};
  Problem problem = Problem::normal(scenario, heads, random);
  problem.options.softcap = variant.softcap;
  if (variant.mask_dtype) problem.mask = random.mask({problem.q.shape[0], 200}, *variant.mask_dtype);
  if (variant.has_alibi) problem.alibi_slopes = filled(0.02, {heads.q_heads}, DType::float32);
  return problem;
}

/// The family and the variant that must run, when `family` is the best that is allowed.
std::pair<std::string, std::string> cuda_kernel_for(const HopperVariant& variant, const HeadShape& heads,
                                                    const std::string& family) {
  const int64_t dim = heads.head_dim;
  if (family == "general" || heads.dtype == DType::float32 || dim % 16 != 0) {
    const DType kv_dtype = variant.kv_dtype.value_or(heads.dtype);
    return {"general", text(name_of(kv_dtype), dim <= 128 ? "/128x128/all" : "/512x512/all")};
  }
  const std::string_view ampere =
      variant.softcap || variant.mask_dtype || variant.has_alibi || variant.kv_dtype ? "all" : "plain";
  return {family,
          text(name_of(heads.dtype), '/', dim, 'x', dim, '/', family == "hopper" ? variant.name : ampere)};
}

TEST_P(Attention, ReachesEveryCudaKernel) {
  if (device.kind == DeviceKind::vulkan) GTEST_SKIP() << "its shaders are chosen otherwise";
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    for (const int64_t dim : {7, 64, 128, 256}) {
      for (const HopperVariant& variant : kHopperVariants) {
        SCOPED_TRACE(text(name_of(dtype), ", dim ", dim, ", ", variant.name));
        const Problem problem = problem_for(variant, {4, 1, dim, dtype}, random);
        const Problem placed = problem.on(device);
        const Result result = placed.blank_result();
        Plan plan(problem.scenario.batch(), problem.heads, device, problem.scenario.options);
        plan.run(placed.q, placed.k, placed.v, result.output(), placed.run_options());
        EXPECT_TRUE(matches(result, problem.oracle(), Bound::per_element(dtype)));
        if (device.kind != DeviceKind::cuda) continue;
        const Description ran = plan.describe();
        EXPECT_EQ(std::pair(ran.kernel, ran.variant),
                  cuda_kernel_for(variant, problem.heads, GetParam().family));
      }
    }
  }
}

/// Hopper's softmax bets that this does not happen. Unnoticed, it would overflow a float16 weight.
TEST_P(Attention, ALaterKeyMayFarOutweighTheFirstOnes) {
  if (device.kind != DeviceKind::cuda) GTEST_SKIP() << "it makes no such bet";
  for (const int64_t dim : {64, 128, 256, 512}) {
    for (const HopperVariant& variant : kHopperVariants) {
      SCOPED_TRACE(text("dim ", dim, ", ", variant.name));
      Problem problem = problem_for(variant, {4, 1, dim, DType::float16}, random);
      problem.options.scale = 8 / std::sqrt(dim);
      EXPECT_TRUE(
          matches(problem.on(device).run_paged(), problem.oracle(), Bound::per_vector(DType::float16, dim)));
    }
  }
}

TEST_P(Attention, WideAndUnequalHeadsTakeTensorCores) {
  if (device.kind != DeviceKind::cuda || GetParam().family == "general") GTEST_SKIP() << "it has none";
  using Form = std::tuple<int, int, int32_t, std::string, std::string>;
  for (const auto& [qk_dim, v_dim, page_size, hopper, ampere] : {
           Form{192, 128, 16, "192x128/tma", "256x256/plain"},
           {192, 128, 5, "192x128/gather+all", "256x256/plain"},
           {128, 24, 16, "128x128/tma", "128x128/plain"},
           {512, 512, 8, "576x512/tma", "576x512/all"},
           {512, 512, 5, "576x512/gather+all", "576x512/all"},
           {576, 512, 16, "576x512/latent+tma", "576x512/latent+all"},
           {576, 512, 1, "576x512/latent+gather+all", "576x512/latent+all"},
       }) {
    const std::string& variant = GetParam().family == "hopper" ? hopper : ampere;
    SCOPED_TRACE(variant);
    // The prefix is longer than a span of the carry.
    Scenario scenario = shared_prefix(16560, {3, 40, 150}, 1, page_size, random);
    scenario.options = {.share = Share::always, .num_splits = 1};
    Problem problem = Problem::normal(scenario, {12, 1, qk_dim, DType::float16, v_dim}, random);
    Problem placed = problem.on(device);
    if (variant.find("latent") != std::string::npos) {
      for (Problem* each : {&problem, &placed}) static_cast<Tensor&>(each->v) = each->k.slice(3, 0, v_dim);
    }
    const Result result = placed.blank_result();
    Plan plan(scenario.batch(), problem.heads, device, scenario.options);
    plan.run(placed.q, placed.k, placed.v, result.output());
    EXPECT_TRUE(matches(result, problem.oracle(), Bound::per_vector(DType::float16, v_dim)));
    // Some cards lack the shared memory for wide heads, but none that has the Hopper kernel.
    if (qk_dim <= 256 || GetParam().family == "hopper") {
      EXPECT_EQ(plan.describe().variant, "float16/" + variant);
    }
  }
}

/// On Hopper, one task takes several heads of such a leaf.
TEST_P(Attention, ManyShortLeaves) {
  if (device.kind != DeviceKind::cuda) GTEST_SKIP() << "it has no path of their own";
  std::vector<int32_t> leaves(90);
  for (int32_t& length : leaves) length = random.between(2, 66);
  for (const int64_t dim : {64, 128, 256}) {
    for (const HopperVariant& variant : kHopperVariants) {
      SCOPED_TRACE(text("dim ", dim, ", ", variant.name));
      Scenario scenario = shared_prefix(80, leaves, random.pick({1, 2}), variant.page_size, random);
      scenario.options = {.causal = true, .share = Share::always, .kv_dtype = variant.kv_dtype};
      if (variant.has_capacity) scenario.options.capacity = Capacity{100, 200, 2000};
      if (random.chance(0.3)) scenario.options.window = 45;
      const DType dtype = random.pick({DType::float16, DType::bfloat16});
      Problem problem = Problem::normal(scenario, {random.pick({6, 18, 42}), 6, dim, dtype}, random);
      problem.options.softcap = variant.softcap;
      const Problem placed = problem.on(device);
      const Result result = placed.blank_result();
      Plan(scenario.batch(), problem.heads, device, scenario.options)
          .run(placed.q, placed.k, placed.v, result.output(), placed.run_options());
      EXPECT_TRUE(matches(result, problem.oracle(), Bound::per_element(dtype)));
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
