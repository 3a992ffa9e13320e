// Attention against float64, over random batches, dtypes, options and strides.
#include <cmath>
#include <set>

#include "contract/text.h"
#include "support/accuracy.h"
#include "support/device_test.h"
#include "support/guarded.h"
#include "support/problem.h"

namespace cascadekv::test {
namespace {

/// What a call takes beside the batch, placed on a stage.
struct Placed {
  Tensor q;
  Tensor k;
  Tensor v;
  State result;
  RunOptions options;

  [[nodiscard]] Output output() const { return {result.out, result.lse}; }
};

/// Splits axis `axis` into two, the second of size `inner`.
Tensor unflattened(Tensor tensor, int axis, int64_t inner) {
  for (int later = tensor.rank++; later > axis; --later) {
    tensor.shape[later] = tensor.shape[later - 1];
    tensor.strides[later] = tensor.strides[later - 1];
  }
  tensor.shape[axis] /= inner;
  tensor.strides[axis] *= inner;
  tensor.shape[axis + 1] = inner;
  return tensor;
}

constexpr auto kDims = {1, 20, 64, 64, 80, 128, 128, 128, 256, 260};
constexpr auto kDTypes = {DType::float16, DType::float16, DType::bfloat16, DType::float32};

/// Numbers the pairs of a dim and a dtype from 0. Two pairs share few Vulkan pipelines for attention.
int pair_number(const HeadShape& heads) {
  const std::set<int64_t> dims(kDims.begin(), kDims.end());
  const std::set<DType> dtypes(kDTypes);
  return static_cast<int>(std::distance(dims.begin(), dims.find(heads.head_dim)) * std::ssize(dtypes) +
                          std::distance(dtypes.begin(), dtypes.find(heads.dtype)));
}

class RandomAttention : public DeviceTest {
 protected:
  HeadShape draw_heads() {
    const int64_t kv_heads = random.pick({1, 2, 3});
    HeadShape heads{kv_heads * random.pick({1, 1, 2, 3, 4, 7}), kv_heads, random.pick(kDims),
                    random.pick(kDTypes)};
    if (random.chance(0.15)) heads.v_head_dim = random.pick({4, 48, 136});
    return heads;
  }

  Problem draw_problem(Scenario scenario, const HeadShape& heads) {
    if (random.chance(0.25)) {
      scenario.options.kv_dtype = random.pick({DType::float8_e4m3fn, DType::float8_e4m3fn, DType::float16});
    }
    scenario.options.batch_invariant = random.chance(0.1);
    const Layout layout = random.pick({Layout::nhd, Layout::hnd});
    Problem problem = Problem::normal(std::move(scenario), heads, random, layout);
    if (problem.k.dtype == DType::float8_e4m3fn)
      problem.options.scales = {draw_scale(heads.kv_heads), draw_scale(heads.kv_heads)};
    if (random.chance(0.5)) draw_run_options(problem);
    return problem;
  }

  Placed place(const Problem& problem, Stage& stage) {
    const Result blank =
        problem.blank_result(random.pick({problem.q.dtype, problem.q.dtype, DType::float32}));
    Placed placed{stage.place(problem.q), stage.place(problem.k), stage.place(problem.v), stage.place(blank),
                  problem.options};
    if (problem.mask) placed.options.mask = stage.place(*problem.mask);
    if (problem.sinks) placed.options.sinks = stage.place(*problem.sinks);
    if (problem.alibi_slopes) placed.options.alibi_slopes = stage.place(*problem.alibi_slopes);
    for (Scale* scale : {&placed.options.scales.k, &placed.options.scales.v}) {
      if (auto* each = std::get_if<Tensor>(scale)) *each = stage.place(*each);
    }
    return placed;
  }

  static void expect_right(const Problem& problem, const Placed& placed, const Stage& stage) {
    const HeadShape& heads = problem.heads;
    const bool is_unit_normal =
        !problem.options.scale && !problem.mask && !problem.alibi_slopes && problem.k.dtype == heads.dtype;
    const Bound bound =
        is_unit_normal ? Bound::per_vector(heads.dtype, problem.v.shape[3]) : Bound::per_element(heads.dtype);
    EXPECT_TRUE(matches(Result::copied_from(placed.result), problem.oracle(), bound))
        << text("heads ", heads.q_heads, '/', heads.kv_heads, ", dims ", heads.head_dim, '/',
                problem.v.shape[3], ", ", name_of(heads.dtype), " on ", name_of(problem.k.dtype),
                ", pages of ", problem.scenario.page_size());
    EXPECT_TRUE(stage.has_intact_guards());
  }

  void check_paged(Scenario scenario) {
    const HeadShape heads = draw_heads();
    if (!is_in_shard(pair_number(heads))) return;
    const Problem problem = draw_problem(std::move(scenario), heads);
    Stage stage(device, random);
    const Placed placed = place(problem, stage);
    const Batch batch = problem.scenario.batch();
    PlanOptions options = problem.scenario.options;
    if (random.chance(0.7)) {
      paged_attention(placed.q, placed.k, placed.v, batch, placed.output(), options, placed.options,
                      stage.placement());
    } else {
      if (random.chance(0.6)) options.capacity = capacity_for(problem);
      Plan plan(batch, problem.heads, device, options);
      plan.run(placed.q, placed.k, placed.v, placed.output(), placed.options);
      const Result first = Result::copied_from(placed.result);
      plan.update(batch);
      plan.run(placed.q, placed.k, placed.v, placed.output(), placed.options);
      EXPECT_TRUE(same_bits(first.out, placed.result.out) && same_bits(first.lse, placed.result.lse));
    }
    expect_right(problem, placed, stage);
  }

  /// Each request is one page.
  Scenario draw_dense_batch() {
    const int32_t keys = random.between(1, random.pick({20, 300, 1500}));
    const int32_t queries = random.between(1, random.pick({1, 8, 150}));
    Scenario scenario = dense_scenario(keys, queries);
    for (const int32_t batch = random.pick({1, 1, 3}); scenario.pool_pages < batch; ++scenario.pool_pages) {
      scenario.tables[0].add({scenario.pool_pages}, keys);
      scenario.q_lens.push_back(queries);
    }
    scenario.options.causal = random.chance(0.6);
    if (random.chance(0.3)) scenario.options.window = random.between(1, keys);
    if (random.chance(0.3)) scenario.options.num_splits = random.pick({1, 2, 5, 40});
    return scenario;
  }

 private:
  Scale draw_scale(int64_t kv_heads) {
    if (random.chance(0.5)) return random.chance(0.3) ? Scale{} : random.uniform(0.25, 2);
    Values each(kv_heads);
    for (double& scale : each) scale = random.uniform(0.25, 2);
    return scales_.emplace_back(array_of(each, {kv_heads}, DType::float32));
  }

  /// Scores spread widely enough for a soft cap to matter.
  void draw_run_options(Problem& problem) {
    const int64_t rows = problem.q.shape[0];
    const int64_t heads = problem.heads.q_heads;
    if (random.chance(0.3)) problem.options.scale = random.uniform(-3, 3) / std::sqrt(problem.heads.head_dim);
    if (random.chance(0.2)) problem.options.softcap = random.uniform(1, 30);
    if (random.chance(0.2)) problem.options.lse_base = LseBase::two;
    if (random.chance(0.2)) problem.sinks = random.normal({heads}, DType::float32);
    if (random.chance(0.2)) {
      Values slopes(heads);
      for (double& slope : slopes) slope = random.uniform(-0.01, 0.1);
      problem.alibi_slopes = array_of(slopes, {heads}, DType::float32);
    }
    if (random.chance(0.6)) return;
    const int64_t columns = random.pick({1, 9, 150});
    const Shape shape = random.chance(0.5) ? Shape{rows, columns} : Shape{rows, heads, columns};
    problem.mask = random.mask(shape, random.pick({DType::boolean, DType::float32, problem.heads.dtype}));
  }

  Capacity capacity_for(const Problem& problem) {
    int64_t entries = 0;
    for (const Table& table : problem.scenario.tables) entries += std::ssize(table.indices);
    const int32_t spare = random.pick({0, 5});
    return {std::ssize(problem.scenario.q_lens) + spare, problem.q.shape[0] + spare, entries + spare};
  }

  std::vector<Buffer> scales_;
};

CASCADEKV_INSTANTIATE(Seeded, RandomAttention, on_each_family());

TEST_P(RandomAttention, Forests) {
  in_random_rounds([&] { check_paged(random_forest(random)); });
}

TEST_P(RandomAttention, Levels) {
  in_random_rounds([&] { check_paged(random_levels(random)); });
}

TEST_P(RandomAttention, DenseBatches) {
  in_random_rounds([&] {
    Scenario scenario = draw_dense_batch();
    const HeadShape heads = draw_heads();
    if (!is_in_shard(pair_number(heads))) return;
    const Problem problem = draw_problem(std::move(scenario), heads);
    Stage stage(device, random);
    Placed placed = place(problem, stage);
    if (problem.heads.head_dim % 4 == 0 && random.chance(0.3)) {
      const auto quads = [&](const Tensor& pages) {
        return unflattened(transposed(problem.as_nhd(pages), 1, 2), 3, 4);
      };
      placed.k = stage.place(transposed(quads(problem.k), 2, 3));
      placed.v = stage.place(quads(problem.v));
      placed.options.layout = Layout::packed4;
    }
    const auto batched = [&](const Tensor& rows) { return unflattened(rows, 0, problem.scenario.q_lens[0]); };
    if (placed.options.mask) placed.options.mask = batched(*placed.options.mask);
    attention(batched(placed.q), placed.k, placed.v, {batched(placed.result.out), batched(placed.result.lse)},
              problem.scenario.options, placed.options, stage.placement());
    expect_right(problem, placed, stage);
  });
}

}  // namespace
}  // namespace cascadekv::test
