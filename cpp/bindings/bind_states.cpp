// The merges, and append_kv.
#include "bindings.h"

namespace cascadekv::python {
namespace {

using namespace nb::literals;

State state_of(const Results& results) { return {results.output.out, *results.output.lse}; }

nb::object call_merge_state(Any v_a, Any s_a, Any v_b, Any s_b, Any lse_base, Any out, Any out_dtype,
                            Any device, Any stream) {
  Context context("merge_state", "v_a", v_a, device, stream);
  const State a{context.anchor(), context.input("s_a", s_a)};
  const State b{context.input("v_b", v_b), context.input("s_b", s_b)};
  const LseBase base = context.lse_base(lse_base);
  const Results results =
      context.results({out, out_dtype, true}, std::span(a.out.shape).first(a.out.rank), "out.out");
  context.launch([&] { merge_state(a, b, state_of(results), base, context.placement()); });
  return context.returned(results);
}

void call_merge_state_in_place(Any v, Any s, Any v_other, Any s_other, Any mask, Any lse_base, Any device,
                               Any stream) {
  Context context("merge_state_in_place", "v", v, device, stream);
  const State state{context.written_anchor(), context.output("s", s)};
  const State other{context.input("v_other", v_other), context.input("s_other", s_other)};
  const std::optional<Tensor> rows = context.optional_input("mask", mask);
  const LseBase base = context.lse_base(lse_base);
  context.launch([&] { merge_state_in_place(state, other, rows, base, context.placement()); });
}

/// [rows, heads, dim], or anything if the arguments are malformed, which the core then refuses.
std::vector<std::int64_t> merged_shape(const Tensor& values, const std::optional<Tensor>& indptr) {
  if (values.rank != (indptr ? 3 : 4)) return {0};
  const std::int64_t rows = indptr ? std::max<std::int64_t>(0, indptr->shape[0] - 1) : values.shape[0];
  return {rows, values.shape[values.rank - 2], values.shape[values.rank - 1]};
}

nb::object call_merge_states(Any v, Any s, Any indptr, Any num_rows, Any lse_base, Any out, Any out_dtype,
                             Any device, Any stream) {
  Context context("merge_states", "v", v, device, stream);
  const State states{context.anchor(), context.input("s", s)};
  MergeOptions options{.indptr = context.optional_input("indptr", indptr),
                       .lse_base = context.lse_base(lse_base)};
  if (nb::hasattr(num_rows, "__dlpack__")) {
    options.num_rows = context.input("num_rows", num_rows);
  } else if (!num_rows.is_none()) {
    options.num_rows = context.integer("num_rows", num_rows);
  }
  const Results results =
      context.results({out, out_dtype, true}, merged_shape(states.out, options.indptr), "out.out");
  context.launch([&] { merge_states(states, state_of(results), options, context.placement()); });
  return context.returned(results);
}

void call_append_kv(Any k_pages, Any v_pages, Any k, Any v, Any slots, Any layout, Any k_scale, Any v_scale,
                    Any device, Any stream) {
  Context context("append_kv", "k_pages", k_pages, device, stream);
  const Tensor key_pages = context.written_anchor();
  const auto value_pages =
      v_pages.is_none() ? std::nullopt : std::optional(context.output("v_pages", v_pages));
  const Tensor keys = context.input("k", k);
  const std::optional<Tensor> values = context.optional_input("v", v);
  const Tensor places = context.input("slots", slots);
  const Layout order = context.layout(layout);
  const CacheScales scales{context.scale("k_scale", k_scale), context.scale("v_scale", v_scale)};
  context.launch(
      [&] { append_kv(key_pages, value_pages, keys, values, places, order, context.placement(), scales); });
}

}  // namespace

void bind_states(nb::module_& module) {
  module.def("merge_state", call_merge_state, required("v_a"), required("s_a"), required("v_b"),
             required("s_b"), required("lse_base") = "e", optional("out"), optional("out_dtype"),
             optional("device"), optional("stream"));
  module.def("merge_state_in_place", call_merge_state_in_place, required("v"), required("s"),
             required("v_other"), required("s_other"), optional("mask"), required("lse_base") = "e",
             optional("device"), optional("stream"));
  module.def("merge_states", call_merge_states, required("v"), required("s"), optional("indptr"),
             optional("num_rows"), required("lse_base") = "e", optional("out"), optional("out_dtype"),
             optional("device"), optional("stream"));
  module.def("append_kv", call_append_kv, nb::kw_only(), required("k_pages"), optional("v_pages"),
             required("k"), optional("v"), required("slots"), required("layout") = "NHD", optional("k_scale"),
             optional("v_scale"), optional("device"), optional("stream"));
}

}  // namespace cascadekv::python
