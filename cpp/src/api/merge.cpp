#include "cascadekv/merge.h"

#include "api/call.h"
#include "api/staging.h"
#include "api/views.h"

namespace cascadekv {
namespace {

struct StateArgument {
  Argument out;
  Argument lse;
};

/// `leading` is the shape of the LSE.
void check_state(Call& call, StateArgument state, const Axes& leading, int64_t dim, bool is_written) {
  const auto check = is_written ? &Call::output : &Call::input;
  call.floating(state.out);
  call.dtype(state.lse, {DType::float32});
  (call.*check)(state.out, leading.then({{"dim", dim}}));
  (call.*check)(state.lse, leading);
}

void check_dim(const Call& call, Argument values) {
  if (call.extent(values, values.tensor.rank - 1, kMaxVDim) == 0) {
    call.fail(values.name, " has dim 0, expected 1 to ", kMaxVDim);
  }
}

/// Checks the states of a pairwise merge.
void check_pair(Call& call, StateArgument a, StateArgument b, StateArgument result) {
  const Tensor& first = a.out.tensor;
  call.floating(a.out);
  call.input(a.out, {{"rows"}, {"heads"}, {"dim"}});
  const Axes leading{{"rows", call.extent(a.out, 0)}, {"heads", call.extent(a.out, 1)}};
  check_state(call, a, leading, first.shape[2], false);
  check_state(call, b, leading, first.shape[2], false);
  check_state(call, result, leading, first.shape[2], true);
  if (first.dtype != DType::float32) call.dtype(b.out, {first.dtype, DType::float32});
  call.dtype(result.out, {first.dtype, b.out.tensor.dtype, DType::float32});
  check_dim(call, a.out);
}

Destination destination_of(Staging& staging, const State& result, LseBase base) {
  return {.out = rows_view(staging.output(result.out)),
          .lse = rows_view(staging.output(result.lse)),
          .sinks = {},
          .lse_from_log2 = from_log2(base)};
}

void launch_pair(const Call& call, const State& a, const State& b, const State& result,
                 const std::optional<Tensor>& mask, LseBase base, Stream stream) {
  if (a.out.elements() == 0) return;
  Staging staging(call.device());
  const auto view = [&](const State& state) {
    return StateView{rows_view(staging.input(state.out)), rows_view(staging.input(state.lse))};
  };
  call.backend().merge_pair(
      {.a = view(a),
       .b = view(b),
       .row_mask = mask ? static_cast<const std::uint8_t*>(staging.input(*mask).data) : nullptr,
       .lse_to_log2 = to_log2(base),
       .rows = static_cast<int32_t>(a.out.shape[0]),
       .heads = static_cast<int32_t>(a.out.shape[1]),
       .dim = static_cast<int32_t>(a.out.shape[2]),
       .result = destination_of(staging, result, base)},
      stream);
  staging.finish();
}

SetsView sets_view(const Tensor& tensor, bool is_ragged) {
  const int sets = is_ragged ? 0 : 1;
  return {tensor.data, is_ragged ? 0 : stride_of(tensor, 0), stride_of(tensor, sets),
          stride_of(tensor, sets + 1), tensor.dtype};
}

}  // namespace

void merge_state(const State& a, const State& b, const State& result, LseBase lse_base,
                 const Placement& placement) {
  Call call("merge_state", {"v_a", a.out}, placement);
  if (result.out.elements() > 0 && (result.out == a.out || result.out == b.out)) {
    call.fail("out.out overlaps ", result.out == a.out ? "v_a" : "v_b",
              "; call merge_state_in_place instead");
  }
  check_pair(call, {{"v_a", a.out}, {"s_a", a.lse}}, {{"v_b", b.out}, {"s_b", b.lse}},
             {{"out.out", result.out}, {"out.lse", result.lse}});
  launch_pair(call, a, b, result, {}, lse_base, placement.stream);
}

void merge_state_in_place(const State& state, const State& other, const std::optional<Tensor>& mask,
                          LseBase lse_base, const Placement& placement) {
  Call call("merge_state_in_place", {"v", state.out}, placement);
  const StateArgument target{{"v", state.out}, {"s", state.lse}};
  const bool is_with_itself = other.out == state.out && other.lse == state.lse;
  const StateArgument source =
      is_with_itself ? target : StateArgument{{"v_other", other.out}, {"s_other", other.lse}};
  check_pair(call, target, source, target);
  if (mask) {
    call.dtype({"mask", *mask}, {DType::boolean});
    call.input({"mask", *mask}, {{"rows", state.out.shape[0]}});
  }
  launch_pair(call, state, other, state, mask, lse_base, placement.stream);
}

void merge_states(const State& states, const State& result, const MergeOptions& options,
                  const Placement& placement) {
  const Argument values{"v", states.out};
  Call call("merge_states", values, placement);
  const bool is_ragged = options.indptr.has_value();
  const auto& shape = states.out.shape;
  call.floating(values);
  call.input(values, (is_ragged ? Axes{{"total"}} : Axes{{"rows"}, {"sets"}}).then({{"heads"}, {"dim"}}));
  check_dim(call, values);

  const int sets_axis = is_ragged ? 0 : 1;
  MergeArguments arguments;
  arguments.sets = call.extent(values, sets_axis);
  arguments.heads = call.extent(values, sets_axis + 1);
  arguments.dim = call.extent(values, sets_axis + 2, kMaxVDim);
  if (options.indptr) {
    const Argument indptr{"indptr", *options.indptr};
    call.indices(indptr, {{"rows + 1"}});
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
  const auto* live_rows = std::get_if<Tensor>(&options.num_rows);
  if (live_rows != nullptr) {
    call.indices({"num_rows", *live_rows}, live_rows->rank == 0 ? Axes{} : Axes{{"elements", 1}});
  } else if (const auto* count = std::get_if<int64_t>(&options.num_rows)) {
    arguments.rows = call.within("num_rows", *count, 0, arguments.rows);
  }
  if (arguments.rows == 0 || arguments.heads == 0) return;

  Staging staging(call.device());
  if (options.indptr) arguments.indptr = index_view(staging.input(*options.indptr));
  if (live_rows != nullptr) arguments.live_rows = index_view(staging.input(*live_rows));
  arguments.values = sets_view(staging.input(states.out), is_ragged);
  arguments.lse = sets_view(staging.input(states.lse), is_ragged);
  arguments.lse_to_log2 = to_log2(options.lse_base);
  arguments.result = destination_of(staging, result, options.lse_base);
  call.backend().merge(arguments, placement.stream);
  staging.finish();
}

}  // namespace cascadekv
