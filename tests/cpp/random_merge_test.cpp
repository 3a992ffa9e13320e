// Merges against float64, over random shapes, dtypes and strides, with NaN in every empty state.
#include "support/accuracy.h"
#include "support/device_test.h"
#include "support/guarded.h"

namespace cascadekv::test {
namespace {

class RandomMerges : public DeviceTest {
 protected:
  /// [rows, sets, heads, dim]
  Result draw_states(int64_t sets) {
    const Shape leading{random.between(1, 20), sets, random.pick({1, 3, 8})};
    Shape shape = leading;
    shape.push_back(random.pick({1, 20, 64, 128, 128, 260, 512}));
    Result states{random.normal(shape, random.pick({DType::float16, DType::bfloat16, DType::float32})),
                  Buffer(leading, DType::float32)};
    const Tensor lse = reshaped(states.lse, {states.lse.elements()});
    const double spread = random.pick({1, 10, 40});
    for (int64_t index = 0; index < lse.elements(); ++index) {
      const bool is_empty = random.chance(0.15);
      set(lse, {index}, is_empty ? random.pick({-kInf, kInf}) : random.uniform(-spread, spread));
      if (is_empty) fill(select(reshaped(states.out, {lse.elements(), shape[3]}), 0, index), kNan);
    }
    base = random.pick({LseBase::e, LseBase::two});
    return states;
  }

  Result blank_for(const Result& states) {
    const auto& shape = states.out.shape;
    return Result::blank({shape[0], shape[2], shape[3]}, random.pick({states.out.dtype, DType::float32}),
                         kHost);
  }

  void expect_merged(const Result& states, const State& result, const Stage& stage) const {
    EXPECT_TRUE(matches(Result::copied_from(result), merge_oracle(states.state(), base),
                        Bound::per_element(states.out.dtype)));
    EXPECT_TRUE(stage.has_intact_guards());
  }

  LseBase base = LseBase::e;
};

CASCADEKV_INSTANTIATE(Seeded, RandomMerges, on_each_family());

TEST_P(RandomMerges, Pairs) {
  in_random_rounds([&] {
    const Result states = draw_states(2);
    Stage stage(device, random);
    const auto placed = [&](int set) {
      return State{stage.place(select(states.out, 1, set)), stage.place(select(states.lse, 1, set))};
    };
    const State first = placed(0);
    const State second = placed(1);
    const State result = stage.place(blank_for(states));
    merge_state(first, second, result, base, stage.placement());
    expect_merged(states, result, stage);
    merge_state_in_place(first, second, {}, base, stage.placement());
    expect_merged(states, first, stage);
  });
}

TEST_P(RandomMerges, Sets) {
  in_random_rounds([&] {
    const Result states = draw_states(random.between(0, random.pick({3, 20, 150})));
    Stage stage(device, random);
    const State result = stage.place(blank_for(states));
    merge_states(stage.place(states), result, {.lse_base = base}, stage.placement());
    expect_merged(states, result, stage);
  });
}

/// A row takes only its first few sets. For the oracle, the others become empty.
TEST_P(RandomMerges, RaggedSets) {
  in_random_rounds([&] {
    const Result states = draw_states(random.between(1, random.pick({3, 20, 150})));
    const auto [rows, sets, heads, dim, unused] = states.out.shape;
    const Result ragged = Result::blank({rows * sets, heads, dim}, states.out.dtype, kHost);
    Values indptr{0};
    for (int64_t row = 0, total = 0; row < rows; ++row) {
      const int64_t count = random.between(0, static_cast<int32_t>(sets));
      assign(ragged.out.slice(0, total, total + count), select(states.out, 0, row).slice(0, 0, count));
      assign(ragged.lse.slice(0, total, total + count), select(states.lse, 0, row).slice(0, 0, count));
      fill(select(states.lse, 0, row).slice(0, count, sets), -kInf);
      total += count;
      indptr.push_back(static_cast<double>(total));
    }
    Stage stage(device, random);
    const State result = stage.place(blank_for(states));
    const Tensor bounds =
        stage.place(array_of(indptr, {rows + 1}, random.pick({DType::int32, DType::int64})));
    merge_states(stage.place(ragged), result, {.indptr = bounds, .lse_base = base}, stage.placement());
    expect_merged(states, result, stage);
  });
}

}  // namespace
}  // namespace cascadekv::test
