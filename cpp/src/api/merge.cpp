#include "cascadekv/merge.h"

#include "api/call.h"

namespace cascadekv {
namespace {

struct StateArgument {
  Argument out;
  Argument lse;
};

/// `leading` is the shape of the LSE.
void check_state(const Call& call, StateArgument state, const Axes& leading, int64_t dim, bool is_written) {
  const auto check = is_written ? &Call::output : &Call::input;
  call.floating(state.out);
  call.dtype(state.lse, {DType::float32});
  (call.*check)(state.out, leading.then({{"dim", dim}}));
  (call.*check)(state.lse, leading);
}

StateView state_view(const Call& call, StateArgument state) {
  return {rows_view(call.placed(state.out.tensor)), rows_view(call.placed(state.lse.tensor))};
}

Destination destination_of(const Call& call, const State& result, LseBase base) {
  return {.out = rows_view(call.placed(result.out, true)),
          .lse = rows_view(call.placed(result.lse, true)),
          .sinks = {},
          .lse_from_log2 = from_log2(base)};
}

/// Checks the states of a pairwise merge.
MergePairArguments pair_arguments(const Call& call, StateArgument a, StateArgument b, StateArgument result,
                                  LseBase base) {
  const Tensor& first = a.out.tensor;
  call.floating(a.out);
  call.input(a.out, {{"rows"}, {"heads"}, {"dim"}});
  const Axes leading{{"rows", first.shape[0]}, {"heads", first.shape[1]}};
  check_state(call, a, leading, first.shape[2], false);
  check_state(call, b, leading, first.shape[2], false);
  check_state(call, result, leading, first.shape[2], true);
  if (first.dtype != DType::float32) call.dtype(b.out, {first.dtype, DType::float32});
  call.dtype(result.out, {first.dtype, b.out.tensor.dtype, DType::float32});
  return {.a = state_view(call, a),
          .b = state_view(call, b),
          .lse_to_log2 = to_log2(base),
          .rows = call.extent(a.out, 0),
          .heads = call.extent(a.out, 1),
          .dim = call.extent(a.out, 2, kMaxHeadDim),
          .result = destination_of(call, {result.out.tensor, result.lse.tensor}, base)};
}

void check_dim(const Call& call, Argument values) {
  if (values.tensor.shape[values.tensor.rank - 1] == 0) {
    call.fail(values.name, " has dim 0, expected 1 to ", kMaxHeadDim);
  }
}

SetsView sets_view(const Tensor& tensor, bool is_ragged) {
  const int sets = is_ragged ? 0 : 1;
  return {tensor.data, is_ragged ? 0 : stride_of(tensor, 0), stride_of(tensor, sets),
          stride_of(tensor, sets + 1), tensor.dtype};
}

void limit_rows(const Call& call, const MergeOptions& options, MergeArguments& arguments) {
  if (const auto* count = std::get_if<int64_t>(&options.num_rows)) {
    if (*count < 0 || *count > arguments.rows)
      call.fail("num_rows is ", *count, ", expected 0 to ", arguments.rows);
    arguments.rows = static_cast<int32_t>(*count);
  } else if (const auto* tensor = std::get_if<Tensor>(&options.num_rows)) {
    arguments.live_rows =
        call.indices({"num_rows", *tensor}, tensor->rank == 0 ? Axes{} : Axes{{"elements", 1}});
  }
}

}  // namespace

void merge_state(const State& a, const State& b, const State& result, LseBase lse_base,
                 const Placement& placement) {
  const Call call("merge_state", {"v_a", a.out}, placement);
  if (result.out.elements() > 0 && (result.out == a.out || result.out == b.out)) {
    call.fail("out.out overlaps ", result.out == a.out ? "v_a" : "v_b",
              "; call merge_state_in_place instead");
  }
  const MergePairArguments arguments =
      pair_arguments(call, {{"v_a", a.out}, {"s_a", a.lse}}, {{"v_b", b.out}, {"s_b", b.lse}},
                     {{"out.out", result.out}, {"out.lse", result.lse}}, lse_base);
  check_dim(call, {"v_a", a.out});
  if (a.out.elements() > 0) call.backend().merge_pair(arguments, placement.stream);
  call.finish();
}

void merge_state_in_place(const State& state, const State& other, const std::optional<Tensor>& mask,
                          LseBase lse_base, const Placement& placement) {
  const Call call("merge_state_in_place", {"v", state.out}, placement);
  const StateArgument target{{"v", state.out}, {"s", state.lse}};
  const bool is_with_itself = other.out == state.out && other.lse == state.lse;
  const StateArgument source =
      is_with_itself ? target : StateArgument{{"v_other", other.out}, {"s_other", other.lse}};
  MergePairArguments arguments = pair_arguments(call, target, source, target, lse_base);
  check_dim(call, target.out);
  if (mask) {
    call.dtype({"mask", *mask}, {DType::boolean});
    call.input({"mask", *mask}, {{"rows", arguments.rows}});
    arguments.row_mask = static_cast<const std::uint8_t*>(call.placed(*mask).data);
  }
  if (state.out.elements() > 0) call.backend().merge_pair(arguments, placement.stream);
  call.finish();
}

void merge_states(const State& states, const State& result, const MergeOptions& options,
                  const Placement& placement) {
  const Argument values{"v", states.out};
  const Call call("merge_states", values, placement);
  const bool is_ragged = options.indptr.has_value();
  const auto& shape = states.out.shape;
  call.floating(values);
  call.input(values, (is_ragged ? Axes{{"total"}} : Axes{{"rows"}, {"sets"}}).then({{"heads"}, {"dim"}}));
  check_dim(call, values);

  const int sets_axis = is_ragged ? 0 : 1;
  MergeArguments arguments;
  arguments.sets = call.extent(values, sets_axis);
  arguments.heads = call.extent(values, sets_axis + 1);
  arguments.dim = call.extent(values, sets_axis + 2, kMaxHeadDim);
  if (options.indptr) {
    const Argument indptr{"indptr", *options.indptr};
    arguments.indptr = call.indices(indptr, {{"rows + 1"}});
    arguments.rows = call.extent(indptr, 0) - 1;
    if (arguments.rows < 0) call.fail("indptr is empty, expected rows + 1 entries");
  } else {
    arguments.rows = call.extent(values, 0);
  }
  const Axis heads{"heads", arguments.heads};
  const Axes sets = is_ragged ? Axes{{"total", shape[0]}} : Axes{{"rows", shape[0]}, {"sets", shape[1]}};
  check_state(call, {values, {"s", states.lse}}, sets.then({heads}), arguments.dim, false);
  check_state(call, {{"out.out", result.out}, {"out.lse", result.lse}}, {{"rows", arguments.rows}, heads},
              arguments.dim, true);
  call.dtype({"out.out", result.out}, {states.out.dtype, DType::float32});
  limit_rows(call, options, arguments);

  arguments.values = sets_view(call.placed(states.out), is_ragged);
  arguments.lse = sets_view(call.placed(states.lse), is_ragged);
  arguments.lse_to_log2 = to_log2(options.lse_base);
  arguments.result = destination_of(call, result, options.lse_base);
  if (arguments.rows > 0 && arguments.heads > 0) call.backend().merge(arguments, placement.stream);
  call.finish();
}

}  // namespace cascadekv
