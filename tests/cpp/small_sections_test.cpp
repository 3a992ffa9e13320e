// The sections of the case table that are small enough to run under every kernel family.
#include <cmath>
#include <set>

#include "support/accuracy.h"
#include "support/device_test.h"
#include "support/problem.h"

namespace cascadekv::test {
namespace {

TEST(CaseTable, EverySectionHasATest) {
  const std::set<std::string> tested{"merge",          "ragged_merge",   "padded_ragged_merge",
                                     "cascade_decode", "cascade_append", "split_kv",
                                     "mobile",         "shapes",         "widths",
                                     "training"};
  for (const Section& whole : all_sections()) {
    EXPECT_TRUE(tested.contains(whole.name) || whole.name.starts_with("known.")) << whole.name;
  }
}

using SplitKv = DeviceTest;
CASCADEKV_INSTANTIATE(Small, SplitKv, matrix_on_each_family("split_kv"));

TEST_P(SplitKv, GivesTheUnsplitAnswer) {
  const int32_t keys = cell().integer("keys");
  const int32_t dim = cell().integer("dim");
  const double offset = cell().integer("offset");
  Problem problem = Problem::normal(dense_scenario(keys, 1), {1, 1, dim, DType::float32}, random);
  problem.scenario.options.num_splits = cell().integer("splits");
  problem.options.scale = 1;
  // The last channel adds the offset to every score.
  fill(select(problem.q, 2, dim - 1), 1);
  fill(select(problem.k, 3, dim - 1), offset);
  if (cell().integer("visible") < keys) {
    problem.mask = filled(0, {1, keys}, DType::boolean);
    fill(problem.mask->slice(1, 0, cell().integer("visible")), 1);
  }
  // Past 50, a score is only as exact as float32, and a weight depends on two of them.
  Bound bound = Bound::per_element(DType::float32);
  bound.tolerance += 2 * std::abs(offset) * std::numeric_limits<float>::epsilon();
  EXPECT_TRUE(matches(problem.on(device).run_dense(), problem.oracle(), bound));
}

using Mobile = DeviceTest;
CASCADEKV_INSTANTIATE(Small, Mobile, matrix_on_each_family("mobile"));

TEST_P(Mobile, ReadsASliceOfAPackedCache) {
  constexpr int32_t kSpareTokens = 13;
  const auto [q_heads, kv_heads] = cell().pair("heads");
  const int32_t dim = cell().integer("dim");
  const int32_t queries = cell().integer("queries");
  const int32_t keys = cell().integer("past") + queries;
  const DType dtype = cell().dtype();
  Problem problem = Problem::normal(dense_scenario(keys, queries), {q_heads, kv_heads, dim, dtype}, random);
  problem.scenario.options.causal = cell().word("mask") == "causal";
  if (cell().word("mask") == "additive") {
    problem.mask = random.normal({queries, queries}, dtype);
    for (int32_t row = 1; row < queries; ++row) set(*problem.mask, {row, random.between(0, row)}, -kInf);
  }

  const Buffer k_cache = filled(kNan, {kv_heads, dim / 4, keys + kSpareTokens, 4}, dtype);
  const Buffer v_cache = filled(kNan, {kv_heads, keys + kSpareTokens, dim / 4, 4}, dtype);
  const auto by_head = [&, kv_heads = kv_heads](const Tensor& nhd) {
    return transposed(reshaped(nhd, {keys, kv_heads, dim / 4, 4}), 0, 1);
  };
  assign(k_cache.slice(2, 0, keys), transposed(by_head(problem.k), 1, 2));
  assign(v_cache.slice(1, 0, keys), by_head(problem.v));

  Problem packed = problem;
  packed.k = k_cache;
  packed.v = v_cache;
  packed.options.layout = Layout::packed4;
  packed = packed.on(device);
  const Result result = problem.on(device).blank_result();
  attention(packed.q, packed.k.slice(2, 0, keys), packed.v.slice(1, 0, keys), result.output(),
            packed.scenario.options, packed.run_options());
  EXPECT_TRUE(matches(result, problem.oracle(), Bound::per_vector(dtype, dim)));
}

using Shapes = DeviceTest;
CASCADEKV_INSTANTIATE(Small, Shapes, matrix_on_each_family("shapes"));

TEST_P(Shapes, KeepTheLastChannel) {
  const auto [q_heads, kv_heads] = cell().pair("heads");
  const int32_t dim = cell().integer("dim");
  for (const int32_t queries : {1, 3}) {
    SCOPED_TRACE(testing::Message() << queries << " queries a request");
    Scenario scenario = shared_prefix(48, {3, 21, 16}, queries, 16, random);
    scenario.options = {.causal = true, .share = Share::always};
    const Problem problem = Problem::normal(scenario, {q_heads, kv_heads, dim, cell().dtype()}, random);
    // The last channel moves the scores twice as much as all the others together.
    fill(select(problem.q, 2, dim - 1), 2 * std::sqrt(dim));
    EXPECT_TRUE(
        matches(problem.on(device).run_paged(), problem.oracle(), Bound::per_element(cell().dtype())));
  }
}

using Widths = DeviceTest;
CASCADEKV_INSTANTIATE(Small, Widths, matrix_on_each_family("widths"));

TEST_P(Widths, DecodeAndAppend) {
  const auto [qk_dim, v_dim] = cell().pair("dims");
  Scenario scenario = shared_prefix(80, {5, 18, 33}, 1, 16, random);
  scenario.q_lens[0] = 5;
  scenario.options = {.causal = true, .share = Share::always};
  Problem problem = Problem::normal(scenario, {4, 1, qk_dim, cell().dtype(), v_dim}, random);
  if (cell().word("form") == "alibi")
    problem.alibi_slopes = array_of({0.5, 0.1, 0.01, 0}, {4}, DType::float32);
  Problem placed = problem.on(device);
  if (cell().word("form") == "latent" && v_dim <= qk_dim) {
    for (Problem* each : {&problem, &placed}) static_cast<Tensor&>(each->v) = each->k.slice(3, 0, v_dim);
  }
  EXPECT_TRUE(matches(placed.run_paged(), problem.oracle(), Bound::per_vector(cell().dtype(), v_dim)));
}

class Known : public DeviceTest {
 protected:
  static Problem read_problem() {
    const Values queries = cell().numbers("q");
    const Values keys = cell().numbers("keys");
    const int64_t dim = cell().integer("dim");
    const DType dtype = cell().dtype();
    const Shape cache{1, std::ssize(keys), 1, dim};
    Problem problem{dense_scenario(static_cast<int32_t>(keys.size()), static_cast<int32_t>(queries.size())),
                    {1, 1, dim, dtype},
                    array_of(queries, {std::ssize(queries), 1, dim}, dtype),
                    array_of(keys, cache, dtype),
                    array_of(cell().numbers("values"), cache, dtype),
                    {}};
    problem.scenario.options.causal = cell().has("causal") && cell().integer("causal") == 1;
    if (cell().has("scale")) problem.options.scale = cell().numbers("scale").at(0);
    if (cell().has("mask")) {
      const Values columns = cell().numbers("mask");
      Values rows;
      for (size_t row = 0; row < queries.size(); ++row)
        rows.insert(rows.end(), columns.begin(), columns.end());
      problem.mask = array_of(rows, {std::ssize(queries), std::ssize(columns)}, DType::boolean);
    }
    return problem;
  }
};

CASCADEKV_INSTANTIATE(Small, Known, sections_on_each_family("known."));

TEST_P(Known, Answer) {
  const Problem problem = read_problem();
  const Values out = cell().numbers("out");
  const Values lse = cell().numbers("lse");
  const Oracle oracle = problem.oracle();
  const Result written{array_of(out, {std::ssize(out), 1, problem.heads.head_dim}, DType::float32),
                       array_of(lse, {std::ssize(lse), 1}, DType::float32)};
  ASSERT_TRUE(matches(written, oracle, {1e-6, false})) << "the oracle and the table disagree";

  const Oracle table = [&](int64_t row, int64_t head) {
    Expected expected = oracle(row, head);  // For the size of the bound.
    expected.out.assign(expected.out.size(), out.at(row));
    expected.lse = lse.at(row);
    return expected;
  };
  Problem placed = problem.on(device);
  for (const std::string& word : cell().words("splits")) {
    placed.scenario.options.num_splits = word == "0" ? std::nullopt : std::optional(std::stoi(word));
    EXPECT_TRUE(matches(placed.run_dense(), table, Bound::per_element(cell().dtype()))) << word << " splits";
  }
}

}  // namespace
}  // namespace cascadekv::test
