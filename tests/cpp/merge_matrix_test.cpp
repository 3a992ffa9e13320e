// The three merge matrices of the case table.
#include "support/accuracy.h"
#include "support/device_test.h"

namespace cascadekv::test {
namespace {

constexpr DType kHalf = DType::float16;

bool is_prime(int64_t number) {
  for (int64_t factor = 2; factor * factor <= number; ++factor) {
    if (number % factor == 0) return false;
  }
  return number >= 2;
}

/// The CPU leaves out the cells with the most values, which only repeat the loops of the others.
std::optional<Section> small_enough(const Section& cell, bool is_emulated) {
  const double sets = cell.integer(cell.has("sets") ? "sets" : "max_sets");
  const double values = sets * cell.integer("rows") * cell.integer("heads") * cell.integer("dim");
  return values <= (is_emulated ? 1e6 : 3e7) ? std::optional(cell) : std::nullopt;
}

class MergeMatrix : public DeviceTest {
 protected:
  /// On the host, as [rows, sets, heads, dim].
  Result make_states(int64_t rows, int64_t sets) {
    const int64_t heads = cell().integer("heads");
    Result states{random.normal({rows, sets, heads, cell().integer("dim")}, kHalf),
                  Buffer({rows, sets, heads}, DType::float32)};
    if (cell().word("lse") == "sparse") {
      for (int64_t index = 0; index < sets; ++index) {
        fill(select(states.lse, 1, index), is_prime(index) ? 10 : -10);
      }
    } else {
      for (float& lse : std::span(static_cast<float*>(states.lse.data), states.lse.elements())) {
        lse = static_cast<float>(random.uniform(-10, 10));
      }
    }
    return states;
  }

  [[nodiscard]] Result blank(int64_t rows, DType dtype = kHalf) const {
    return Result::blank({rows, cell().integer("heads"), cell().integer("dim")}, dtype, device);
  }

  void expect_routes_match(std::vector<Route> routes, const Result& states) const {
    EXPECT_TRUE(routes_match(std::move(routes), merge_oracle(states.state()),
                             Bound::per_vector(kHalf, cell().integer("dim")),
                             can_check_all(2 * static_cast<double>(states.out.elements()))));
  }
};

using Merge = MergeMatrix;
CASCADEKV_INSTANTIATE(Matrix, Merge, matrix_on_each_device("merge", small_enough));

TEST_P(Merge, AllAtOnceAndPairByPair) {
  const int64_t rows = cell().integer("rows");
  const int64_t sets = cell().integer("sets");
  const Result states = make_states(rows, sets);
  const Result placed = states.on(device);
  const Result at_once = blank(rows);
  merge_states(placed.state(), at_once.state());

  const auto one_set = [&](int64_t index) {
    return State{select(placed.out, 1, index), select(placed.lse, 1, index)};
  };
  const Result chained = blank(rows, DType::float32);
  if (sets == 1) {
    Result empty = blank(rows);
    empty.lse = filled(-kInf, {rows, cell().integer("heads")}, DType::float32, device);
    merge_state(one_set(0), empty.state(), chained.state());
  } else {
    merge_state(one_set(0), one_set(1), chained.state());
  }
  for (int64_t index = 2; index < sets; ++index) merge_state_in_place(chained.state(), one_set(index));
  expect_routes_match({{"merge_states", at_once}, {"the chain", chained}}, states);
}

class RaggedMerge : public MergeMatrix {
 protected:
  /// Gives each row 1 to max_sets sets; the last has them all.
  Values make_indptr(int64_t rows) {
    const int32_t most = cell().integer("max_sets");
    Values indptr{0};
    for (int64_t row = 0; row < rows; ++row) {
      indptr.push_back(indptr.back() + (row > 0 && row == rows - 1 ? most : random.between(1, most)));
    }
    return indptr;
  }

  /// The live sets of each row of `padded`, end to end, on the device.
  [[nodiscard]] Buffer packed(const Tensor& padded, const Values& indptr) const {
    Shape shape(padded.shape.begin() + 1, padded.shape.begin() + padded.rank);
    shape[0] = static_cast<int64_t>(indptr.back());
    const Buffer ragged(shape, padded.dtype);
    for (int64_t row = 0; row < padded.shape[0]; ++row) {
      const auto begin = static_cast<int64_t>(indptr[row]);
      const auto end = static_cast<int64_t>(indptr[row + 1]);
      assign(ragged.slice(0, begin, end), select(padded, 0, row).slice(0, 0, end - begin));
    }
    return moved_to(ragged, device);
  }

  static void pad(const Tensor& lse, const Values& indptr, double value) {
    for (int64_t row = 0; row < lse.shape[0]; ++row) {
      const auto live = static_cast<int64_t>(indptr[row + 1] - indptr[row]);
      fill(select(lse, 0, row).slice(0, live, lse.shape[1]), value);
    }
  }

  [[nodiscard]] Buffer indices(const Values& values, DType dtype = DType::int32) const {
    return array_of(values, {std::ssize(values)}, dtype, device);
  }
};

CASCADEKV_INSTANTIATE(Matrix, RaggedMerge, matrix_on_each_device("ragged_merge", small_enough));

TEST_P(RaggedMerge, RaggedAndPadded) {
  const int64_t rows = cell().integer("rows");
  const Result states = make_states(rows, cell().integer("max_sets"));
  const Values indptr = make_indptr(rows);
  std::vector<Route> routes{{"ragged", blank(rows)}};
  merge_states({packed(states.out, indptr), packed(states.lse, indptr)}, routes[0].result.state(),
               {.indptr = indices(indptr)});

  const Buffer values = moved_to(states.out, device);
  for (const double padding : {-5e4, -kInf}) {
    pad(states.lse, indptr, padding);
    routes.push_back({"padded with " + std::to_string(padding), blank(rows)});
    merge_states({values, moved_to(states.lse, device)}, routes.back().result.state());
  }
  expect_routes_match(routes, states);
}

using PaddedRaggedMerge = RaggedMerge;
CASCADEKV_INSTANTIATE(Matrix, PaddedRaggedMerge, matrix_on_each_device("padded_ragged_merge"));

TEST_P(PaddedRaggedMerge, OnlyLiveRowsAreReadAndWritten) {
  const int64_t allocated = cell().pair("rows").first;
  const int64_t live = cell().pair("rows").second;
  const Result states = make_states(live, cell().integer("max_sets"));
  Values indptr = make_indptr(live);
  pad(states.lse, indptr, -kInf);
  const Result ragged{packed(states.out, indptr), packed(states.lse, indptr)};
  std::vector<Route> routes{{"exact size", blank(live)}};
  merge_states(ragged.state(), routes[0].result.state(), {.indptr = indices(indptr)});

  indptr.resize(allocated + 1, 0);
  const auto add_route = [&](const char* name, const MergeOptions& options) {
    // A bad row would be written as NaN, so NaN cannot mark the rows that must stay as they are.
    const Result result = blank(allocated).on(kHost);
    fill(result.out.slice(0, live, allocated), 7);
    fill(result.lse.slice(0, live, allocated), 7);
    const Result placed{copy_to(result.out, device), copy_to(result.lse, device)};
    merge_states(ragged.state(), placed.state(), options);
    EXPECT_TRUE(same_bits(placed.out.slice(0, live, allocated), result.out.slice(0, live, allocated)))
        << name;
    EXPECT_TRUE(same_bits(placed.lse.slice(0, live, allocated), result.lse.slice(0, live, allocated)))
        << name;
    routes.push_back(
        {name, {copy_to(placed.out.slice(0, 0, live), kHost), copy_to(placed.lse.slice(0, 0, live), kHost)}});
  };
  const Values count{static_cast<double>(live)};
  add_route("num_rows as a number", {indices(indptr), live});
  add_route("num_rows as int32", {indices(indptr), indices(count)});
  add_route("num_rows as int64", {indices(indptr, DType::int64), indices(count, DType::int64)});
  expect_routes_match(routes, states);
}

}  // namespace
}  // namespace cascadekv::test
