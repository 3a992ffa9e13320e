// Merges: empty states, NaN, masks, dtypes and refusals.
#include <cmath>
#include <numbers>

#include "support/accuracy.h"
#include "support/device_test.h"

namespace cascadekv::test {
namespace {

constexpr int64_t kDim = 64;

class States : public DeviceTest {
 protected:
  /// One row for each pair of values, with one head.
  [[nodiscard]] Result state(const Values& out, const Values& lse) const {
    return {array_of(out, {std::ssize(out), 1, kDim}, DType::float16, device),
            array_of(lse, {std::ssize(lse), 1}, DType::float32, device)};
  }

  /// Merges (a, lse_a) with (b, lse_b) by each of the three calls.
  void expect_merge(const Values& out, const Values& lse, double merged_out, double merged_lse,
                    LseBase base = LseBase::e) const {
    const Oracle answer = [&](int64_t, int64_t) {
      return Expected{Values(kDim, merged_out), merged_lse, Values(kDim, std::abs(merged_out))};
    };
    const Bound bound = Bound::per_element(DType::float16);
    const Result first = state({out[0]}, {lse[0]});
    const Result second = state({out[1]}, {lse[1]});
    const Result pair = state({7}, {7});
    merge_state(first.state(), second.state(), pair.state(), base);
    EXPECT_TRUE(matches(pair, answer, bound)) << "merge_state";

    merge_state_in_place(first.state(), second.state(), {}, base);
    EXPECT_TRUE(matches(first, answer, bound)) << "merge_state_in_place";

    const Result both = state(out, lse);
    const Result many = state({7}, {7});
    merge_states({reshaped(both.out, {1, 2, 1, kDim}), reshaped(both.lse, {1, 2, 1})}, many.state(),
                 {.lse_base = base});
    EXPECT_TRUE(matches(many, answer, bound)) << "merge_states";
  }
};

CASCADEKV_INSTANTIATE(Small, States, on_each_family());

TEST_P(States, EmptyIsTheIdentityAndItsOutIsNotRead) {
  expect_merge({kNan, kNan}, {-kInf, -kInf}, 0, -kInf);
  expect_merge({0, 3}, {-kInf, 0}, 3, 0);
  expect_merge({3, kNan}, {0, -kInf}, 3, 0);
}

TEST_P(States, PositiveInfinityCountsAsEmpty) {
  expect_merge({kNan, 3}, {kInf, -2}, 3, -2);
  expect_merge({kNan, kNan}, {kInf, -kInf}, 0, -kInf);
}

TEST_P(States, NanLseGivesNan) {
  expect_merge({1, 3}, {kNan, 0}, kNan, kNan);
  expect_merge({1, 3}, {-kInf, kNan}, kNan, kNan);
}

TEST_P(States, WeightsFollowTheLse) {
  expect_merge({0, 1}, {0, std::log(3)}, 0.75, std::log(4));
  expect_merge({0, 1}, {0, std::log2(3)}, 0.75, 2, LseBase::two);
  expect_merge({1, 3}, {-80000, -80000}, 2, -80000 + std::numbers::ln2);
}

TEST_P(States, AnyDtypeAndDimFromStridedViews) {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    for (const int64_t dim : {1, 6, 72, 260, 512}) {
      SCOPED_TRACE(testing::Message() << name_of(dtype) << ", dim " << dim);
      const Result wider{random.normal({5, 2, 3, dim + 1}, dtype), random.normal({5, 2, 3}, DType::float32)};
      const Oracle oracle = merge_oracle({wider.out.slice(3, 1, dim + 1), wider.lse});
      const Result placed = wider.on(device);
      const Tensor values = placed.out.slice(3, 1, dim + 1);
      const Result many = Result::blank({5, 3, dim}, dtype, device);
      merge_states({values, placed.lse}, many.state());
      EXPECT_TRUE(matches(many, oracle, Bound::per_element(dtype)));

      const Result pair = Result::blank({5, 3, dim}, dtype, device);
      merge_state({select(values, 1, 0), select(placed.lse, 1, 0)},
                  {select(values, 1, 1), select(placed.lse, 1, 1)}, pair.state());
      EXPECT_TRUE(matches(pair, oracle, Bound::per_element(dtype)));
    }
  }
}

TEST_P(States, MaskLeavesOtherRowsAlone) {
  const Result target = state({1, 1, 1}, {0, 0, 0});
  merge_state_in_place(target.state(), state({3, kNan, 5}, {0, kNan, 0}).state(),
                       array_of({1, 0, 1}, {3}, DType::boolean, device));
  EXPECT_TRUE(same_bits(target.out, state({2, 1, 3}, {0}).out));
  EXPECT_EQ(values_of(target.lse)[1], 0);
}

TEST_P(States, RaggedRowsMayBeEmptyAndBadOnesGiveNan) {
  const Result result = state({7, 7, 7, 7, 7}, {7, 7, 7, 7, 7});
  merge_states(state({1, 3, 5}, {0, 0, 0}).state(), result.state(),
               {.indptr = array_of({0, 0, 2, 9, 2, 3}, {6}, DType::int32, device)});
  const Values out{0, 2, kNan, kNan, 5};
  const Values lse{-kInf, std::numbers::ln2, kNan, kNan, 0};
  const Oracle answer = [&](int64_t row, int64_t) {
    return Expected{Values(kDim, out[row]), lse[row], Values(kDim, out[row])};
  };
  EXPECT_TRUE(matches(result, answer, Bound::per_element(DType::float16)));
}

TEST_P(States, RefusedCallsWriteNothing) {
  const Result good = state({1}, {0});
  const Result target = Result::blank({1, 1, kDim}, DType::float16, device);
  const Buffer integers = filled(1, {1, 1, kDim}, DType::int64, device);
  EXPECT_THROW(merge_state_in_place({read_only(target.out), target.lse}, good.state()), ValueError);
  EXPECT_THROW(merge_state(good.state(), good.state(), {target.out, read_only(target.lse)}), ValueError);
  EXPECT_THROW(merge_state(good.state(), state({1, 2}, {0, 0}).state(), target.state()), ValueError);
  EXPECT_THROW(merge_state(good.state(), {integers, good.lse}, target.state()), TypeError);
  EXPECT_THROW(merge_states({reshaped(good.out, {1, 1, 1, kDim}), reshaped(good.lse, {1, 1, 1})},
                            target.state(), {.num_rows = 2}),
               ValueError);
  EXPECT_TRUE(target.is_blank());
}

}  // namespace
}  // namespace cascadekv::test
