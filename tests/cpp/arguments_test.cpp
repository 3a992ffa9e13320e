// The views that attention accepts, and the calls that it refuses.
#include "support/accuracy.h"
#include "support/device_test.h"
#include "support/problem.h"

namespace cascadekv::test {
namespace {

constexpr HeadShape kHeads{8, 2, 128, DType::float16};

class Arguments : public DeviceTest {
 protected:
  Problem make_problem(int32_t queries = 1) {
    Scenario scenario = shared_prefix(160, {40, 55, 41}, queries, 16, random);
    scenario.options = {.causal = true, .share = Share::always};
    return Problem::normal(scenario, kHeads, random);
  }

  static testing::AssertionResult is_accurate(const Result& result, const Problem& problem) {
    return matches(result, problem.oracle(), Bound::per_vector(kHeads.dtype, kHeads.head_dim));
  }

  /// A copy on the device, `shift` elements into a NaN buffer whose `axis` is `extra` longer.
  Tensor embedded(const Tensor& source, int axis, int64_t shift, int64_t extra) {
    Shape shape = shape_of(source);
    shape[axis] += extra;
    const Buffer wider = filled(kNan, shape, source.dtype);
    assign(wider.slice(axis, shift, shift + source.shape[axis]), source);
    return kept_.emplace_back(moved_to(wider, device)).slice(axis, shift, shift + source.shape[axis]);
  }

  /// A contiguous copy on the device, one element past an aligned address.
  Tensor misaligned(const Tensor& source) {
    return reshaped(embedded(reshaped(source, {source.elements()}), 0, 1, 1), shape_of(source));
  }

  /// Runs a decode and an append, with their tensors placed by `place(tensor, is_pages)`.
  template <typename Place>
  void check_views(Place place) {
    for (const int32_t queries : {1, 40}) {
      const Problem problem = make_problem(queries);
      const Result blank = problem.blank_result();
      const State output{place(blank.out, false), place(blank.lse, false)};
      paged_attention(read_only(place(problem.q, false)), read_only(place(problem.k, true)),
                      read_only(place(problem.v, true)), problem.scenario.batch(), {output.out, output.lse},
                      problem.scenario.options);
      EXPECT_TRUE(is_accurate({copy_to(output.out, kHost), copy_to(output.lse, kHost)}, problem));
    }
  }

 private:
  std::vector<Buffer> kept_;
};

CASCADEKV_INSTANTIATE(Small, Arguments, on_each_family());

TEST_P(Arguments, HeadsSlicedFromAPackedTensor) {
  check_views([&](const Tensor& tensor, bool is_pages) { return embedded(tensor, is_pages ? 2 : 1, 1, 4); });
}

TEST_P(Arguments, OddStrides) {
  check_views([&](const Tensor& tensor, bool) { return embedded(tensor, tensor.rank - 1, 0, 3); });
}

TEST_P(Arguments, PointersOffByOneElement) {
  for (const bool shifts_pages : {false, true}) {
    check_views([&](const Tensor& tensor, bool is_pages) {
      return is_pages == shifts_pages ? misaligned(tensor) : embedded(tensor, 0, 0, 0);
    });
  }
}

TEST_P(Arguments, NegativeStrides) {
  const auto flipped = [](Tensor tensor) {
    tensor.data = address(tensor, {tensor.shape[0] - 1});
    tensor.strides[0] = -tensor.strides[0];
    return tensor;
  };
  check_views([&](const Tensor& tensor, bool) { return flipped(embedded(flipped(tensor), 0, 0, 0)); });
}

TEST_P(Arguments, KeysAndValuesInOnePool) {
  const Problem problem = make_problem(40);
  const Buffer both({problem.k.shape[0], 2, 16, kHeads.kv_heads, kHeads.head_dim}, kHeads.dtype);
  assign(select(both, 1, 0), problem.k);
  assign(select(both, 1, 1), problem.v);
  const Buffer pool = moved_to(both, device);
  const Problem placed = problem.on(device);
  const Result result = placed.blank_result();
  paged_attention(placed.q, select(pool, 1, 0), select(pool, 1, 1), problem.scenario.batch(), result.output(),
                  problem.scenario.options);
  EXPECT_TRUE(is_accurate(result, problem));
}

TEST_P(Arguments, NothingBesideTheOutputIsWritten) {
  constexpr int64_t kMargin = 8;
  for (const int32_t queries : {1, 40}) {
    const Problem problem = make_problem(queries).on(device);
    const int64_t rows = problem.q.shape[0];
    const Buffer untouched =
        filled(7, {rows + 2, kHeads.q_heads, kHeads.head_dim + 2 * kMargin}, kHeads.dtype);
    const auto inside = [&](const Tensor& whole) {
      return whole.slice(0, 1, rows + 1).slice(2, kMargin, kMargin + kHeads.head_dim);
    };
    const Buffer guarded = copy_to(untouched, device);
    paged_attention(problem.q, problem.k, problem.v, problem.scenario.batch(), {inside(guarded)},
                    problem.scenario.options);
    assign(inside(untouched), copy_to(problem.run_paged().out, kHost));
    EXPECT_TRUE(same_bits(guarded, untouched));
  }
}

TEST_P(Arguments, RefusedCallsWriteNothing) {
  const Problem good = make_problem().on(device);
  const Result result = good.blank_result();
  const auto call = [&](auto spoil) {
    Problem problem = good;
    Output output = result.output();
    spoil(problem, output);
    paged_attention(problem.q, problem.k, problem.v, problem.scenario.batch(), output,
                    problem.scenario.options, problem.options);
  };
  const auto with_page = [&](int32_t page) {
    call([&](Problem& bad, Output&) { bad.scenario.tables[0].indices.back() = page; });
  };
  EXPECT_THROW(with_page(-1), ValueError);
  EXPECT_THROW(with_page(good.scenario.pool_pages), ValueError);
  EXPECT_THROW(call([](Problem& bad, Output&) { bad.scenario.tables[0].lengths[0] += 16; }), ValueError);
  EXPECT_THROW(call([](Problem& bad, Output&) { bad.scenario.tables[0].indptr[2] = 1; }), ValueError);
  EXPECT_THROW(call([](Problem& bad, Output&) { bad.scenario.tables[0].page_size = 32; }), ValueError);
  EXPECT_THROW(call([](Problem& bad, Output&) { bad.scenario.q_lens[0] = 2; }), ValueError);
  EXPECT_THROW(call([](Problem& bad, Output&) { bad.q.strides[2] = 2; }), ValueError);
  EXPECT_THROW(call([](Problem& bad, Output&) { bad.q.data = static_cast<char*>(bad.q.data) + 1; }),
               ValueError);
  EXPECT_THROW(call([](Problem& bad, Output&) { bad.options.softcap = -1; }), ValueError);
  EXPECT_THROW(call([](Problem& bad, Output&) { bad.options.layout = Layout::packed4; }), ValueError);
  EXPECT_THROW(call([](Problem& bad, Output&) { bad.v.dtype = DType::bfloat16; }), TypeError);
  EXPECT_THROW(call([](Problem&, Output& bad) { bad.out.dtype = DType::bfloat16; }), TypeError);
  EXPECT_THROW(call([](Problem&, Output& bad) { bad.out.read_only = true; }), ValueError);
  EXPECT_THROW(call([&](Problem&, Output& bad) { bad.lse = read_only(result.lse); }), ValueError);
  EXPECT_THROW(call([](Problem&, Output& bad) { bad.out.strides[0] = 0; }), ValueError);
  EXPECT_TRUE(result.is_blank());
}

TEST_P(Arguments, HeadShapesHaveLimits) {
  const Scenario scenario = dense_scenario(4, 1);
  EXPECT_THROW(Plan(scenario.batch(), {7, 2, 64}, device), ValueError);
  EXPECT_THROW(Plan(scenario.batch(), {8, 0, 64}, device), ValueError);
  EXPECT_THROW(Plan(scenario.batch(), {8, 2, 0}, device), ValueError);
  EXPECT_THROW(Plan(scenario.batch(), {8, 2, 513}, device), ValueError);
  EXPECT_THROW(Plan(scenario.batch(), {8, 2, 64, DType::int32}, device), TypeError);
}

TEST_P(Arguments, MixedDevicesAreNamedInTheError) {
  Problem problem = make_problem().on(device);
  problem.k.device = device == kHost ? Device{DeviceKind::cuda, 0} : kHost;
  try {
    FAIL() << "wrote " << problem.run_paged().out.elements() << " elements";
  } catch (const ValueError& error) {
    const std::string message = error.what();
    EXPECT_NE(message.find("cpu"), std::string::npos) << message;
    EXPECT_NE(message.find((device == kHost ? problem.k.device : device).name()), std::string::npos)
        << message;
  }
}

}  // namespace
}  // namespace cascadekv::test
