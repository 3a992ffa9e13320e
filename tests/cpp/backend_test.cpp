// What the Backend contract asks of the CPU and of Vulkan, where the tests of the public API do not reach.
#include <cmath>
#include <cstring>
#include <limits>

#include "api/registry.h"
#include "plan/planner.h"
#include "support/accuracy.h"
#include "support/device_test.h"
#include "support/problem.h"

namespace cascadekv::test {
namespace {

class BackendContract : public DeviceTest {
 protected:
  /// Device memory, and on the host what it should hold.
  struct Pool {
    std::vector<char> expected;
    std::shared_ptr<void> memory;

    [[nodiscard]] char* at(int64_t offset) const { return static_cast<char*>(memory.get()) + offset; }
  };

  [[nodiscard]] Backend& backend() const { return backend_for(device); }

  Pool random_pool(int64_t bytes) {
    Pool pool{std::vector<char>(bytes), backend().allocate(bytes)};
    for (char& byte : pool.expected) byte = static_cast<char>(random.between(0, 255));
    backend().copy(pool.memory.get(), pool.expected.data(), bytes);
    return pool;
  }

  [[nodiscard]] bool is_as_expected(const Pool& pool) const {
    std::vector<char> actual(pool.expected.size());
    backend().copy_to_host(actual.data(), pool.memory.get(), actual.size());
    return actual == pool.expected;
  }
};

std::vector<Case> off_cuda() {
  std::vector<Case> cases = on_each_family();
  std::erase_if(cases, [](const Case& test) { return test.device == "cuda"; });
  return cases;
}

CASCADEKV_INSTANTIATE(Small, BackendContract, off_cuda());

TEST_P(BackendContract, CopiesPagesOfAnySizeAndAlignmentAndNothingElse) {
  struct Paging {
    int64_t start;
    int64_t stride;
    int64_t bytes;
  };
  const std::vector<PageCopy> copies{{0, 5}, {0, 1}, {6, 2}, {3, 7}};
  std::vector<Pool> pools;
  std::vector<PageArrays> arrays;
  for (const auto [start, stride, bytes] :
       {Paging{0, 4096, 4096}, {16, 100'000, 70'000}, {4, 44, 36}, {1, 20'001, 19'999}, {0, 1, 1}}) {
    Pool& pool = pools.emplace_back(random_pool(start + 9 * stride));
    arrays.push_back({pool.at(start), pool.at(start), stride, bytes});
    char* pages = &pool.expected[start];
    for (const PageCopy copy : copies) {
      std::memcpy(pages + copy.target * stride, pages + copy.source * stride, bytes);
    }
  }
  backend().copy_pages({arrays, copies}, {});
  for (const Pool& pool : pools) EXPECT_TRUE(is_as_expected(pool)) << pool.expected.size();
}

TEST_P(BackendContract, MovesAPoolAsOnePage) {
  constexpr int64_t kBytes = 3'000'002;
  const Pool source = random_pool(kBytes);
  Pool target = random_pool(kBytes + 100);
  std::ranges::copy(source.expected, target.expected.begin());
  const std::vector<PageArrays> arrays{{source.at(0), target.at(0), 0, kBytes}};
  const std::vector<PageCopy> copies{{0, 0}};
  backend().copy_pages({arrays, copies}, {});
  EXPECT_TRUE(is_as_expected(target));
  EXPECT_TRUE(is_as_expected(source));
}

TEST_P(BackendContract, AnExecutorNamesItsFamily) {
  const auto executor = backend().create_executor({8, 2, 64, 64, DType::float16, DType::float16});
  EXPECT_EQ(executor->kernel().family, GetParam().family);
}

/// A view of the first channels of each head.
Tensor first_channels(Tensor tensor, int64_t count) {
  tensor.shape[tensor.rank - 1] = count;
  return tensor;
}

// The public API takes one head_dim. So the arrays have the larger width, and the oracle sees zeros in the
// channels that the back end is not told of. Those of the arrays that it gets are NaN.
TEST_P(BackendContract, KeysAndValuesMayDifferInWidth) {
  for (const auto& [qk_dim, v_dim] : {std::pair{96, 40}, {21, 96}}) {
    Scenario scenario = shared_prefix(128, {3, 40, 20}, 2, 16, random);
    scenario.options = {.causal = true, .num_splits = 2};
    const Problem problem = Problem::normal(scenario, {8, 2, 96, DType::float16}, random);
    const auto fill_unused = [](const Tensor& tensor, int32_t dim, double value) {
      if (dim == 96) return;
      Tensor unused = first_channels(tensor, 96 - dim);
      unused.data = static_cast<char*>(unused.data) + dim * size_of(tensor.dtype);
      fill(unused, value);
    };
    const auto fill_inputs = [&, qk = qk_dim, v = v_dim](double value) {
      fill_unused(problem.q, qk, value);
      fill_unused(problem.k, qk, value);
      fill_unused(problem.v, v, value);
    };
    fill_inputs(NAN);
    const Buffer q = copy_to(problem.q, device);
    const Buffer k = copy_to(problem.k, device);
    const Buffer v = copy_to(problem.v, device);
    const Result result = Result::blank(shape_of(q), DType::float16, device);
    fill_inputs(0);

    const Heads heads{8, 2, qk_dim, v_dim, DType::float16, DType::float16};
    const auto rows = [](const Tensor& tensor) {
      return RowsView{tensor.data, 0, tensor.strides[0], tensor.strides[1], 0, tensor.dtype};
    };
    const auto pages = [](const Tensor& tensor) {
      return PagesView{tensor.data, tensor.strides[0], tensor.strides[1], tensor.strides[2]};
    };
    AttendArguments arguments;
    arguments.q = rows(q);
    arguments.cache = {pages(k), pages(v), k.shape[0], 16, 2, qk_dim, v_dim, DType::float16};
    arguments.scale = 1 / std::sqrt(96.0F);
    arguments.result = {rows(result.out), rows(result.lse), {}, kLn2};
    const auto executor = backend().create_executor(heads);
    executor->load(
        planner::make_plan(scenario.batch(), scenario.options, heads, executor->model(), {}).schedule, {});
    executor->attend(arguments, {}, nullptr);

    const Result fetched = Result::copied_from(result.state());
    if (v_dim < 96) {
      EXPECT_TRUE(std::isnan(get(fetched.out, {0, 0, v_dim})));
    }
    fill_unused(fetched.out, v_dim, 0);
    EXPECT_TRUE(matches(fetched, problem.oracle(), Bound::per_element(DType::float16)))
        << qk_dim << " " << v_dim;
  }
}

/// A view in which `axis` repeats its one entry.
Tensor repeated(Tensor tensor, int axis, int64_t count) {
  tensor.shape[axis] = count;
  tensor.strides[axis] = 0;
  return tensor;
}

// Equal values are the worst case for a running sum, because every addition rounds the same way.
testing::AssertionResult is_mean_of_equal_values(const Result& result, const Tensor& value, int64_t count) {
  const double exact = values_of(value)[0];
  for (const double out : values_of(result.out)) {
    if (!(std::abs(out / exact - 1) <= tolerance_of(value.dtype))) {
      return testing::AssertionFailure() << "the relative error is " << out / exact - 1;
    }
  }
  for (const double lse : values_of(result.lse)) {
    if (!(std::abs(lse - std::log(count)) <= 1e-3))
      return testing::AssertionFailure() << "the LSE is " << lse;
  }
  return testing::AssertionSuccess();
}

TEST_P(BackendContract, AVeryLongSumStaysWithinTheBoundUnderEveryOption) {
  constexpr int32_t kKeys = (1 << 20) + 5000;
  const Scenario scenario = dense_scenario(kKeys, 1);
  std::vector<PlanOptions> options(4);
  options[0].num_splits = options[1].num_splits = 1;
  options[1].batch_invariant = options[2].batch_invariant = true;
  options[3].capacity = Capacity{1, 1, 1};
  // These reach the CPU's streaming and wide kernels, and the kernels that take only 16 bits.
  std::vector<HeadShape> shapes{
      {1, 1, 4, DType::float32}, {12, 1, 4, DType::float32}, {12, 1, 4, DType::float16}};
  if (is_software()) shapes.resize(1);
  for (const HeadShape& heads : shapes) {
    const Buffer q = filled(0, {1, heads.q_heads, 4}, heads.dtype, device);
    const Buffer k = filled(0, {1, 1, 1, 4}, heads.dtype, device);
    const Buffer v = filled(1.2345, {1, 1, 1, 4}, heads.dtype, device);
    for (size_t index = 0; index < options.size(); ++index) {
      const Result result = Result::blank(shape_of(q), DType::float32, device);
      Plan(scenario.batch(), heads, device, options[index])
          .run(q, repeated(k, 1, kKeys), repeated(v, 1, kKeys), result.output());
      EXPECT_TRUE(is_mean_of_equal_values(result, v, kKeys))
          << heads.q_heads << " heads of " << name_of(heads.dtype) << ", options " << index;
    }
  }
}

TEST_P(BackendContract, AMergeOfVeryManyStatesStaysWithinTheBound) {
  constexpr int64_t kSets = 1 << 18;
  const Buffer values = filled(1.2345, {1, 1, 1, 4}, DType::float32, device);
  const Buffer lse = filled(0, {1, kSets, 1}, DType::float32, device);
  const Result result = Result::blank({1, 1, 4}, DType::float32, device);
  merge_states({repeated(values, 1, kSets), lse}, result.state());
  EXPECT_TRUE(is_mean_of_equal_values(result, values, kSets));
}

TEST_P(BackendContract, ASoftCapBoundsLogitsThatWouldOverflow) {
  for (const int32_t queries : {1, 5}) {
    Problem problem = Problem::normal(dense_scenario(70, queries), {8, 2, 64, DType::float32}, random);
    problem.options.scale = std::numeric_limits<float>::max();
    problem.options.softcap = 3;
    EXPECT_TRUE(
        matches(problem.on(device).run_paged(), problem.oracle(), Bound::per_element(DType::float32)));
  }
}

TEST_P(BackendContract, RowsMaySeeOnlySomePassesOfALongItem) {
  const int32_t two_passes = is_software() ? 2 * 2048 : 2 * 32768;
  for (const int32_t queries : {2, 9}) {
    // The last pass has one key, which only the last query sees.
    Scenario scenario = dense_scenario(two_passes + 1, queries);
    scenario.options = {.causal = true, .num_splits = 1, .batch_invariant = true};
    const Problem problem = Problem::normal(scenario, {2, 1, 8, DType::float32}, random);
    EXPECT_TRUE(
        matches(problem.on(device).run_paged(), problem.oracle(), Bound::per_element(DType::float32)));
  }
}

}  // namespace
}  // namespace cascadekv::test
