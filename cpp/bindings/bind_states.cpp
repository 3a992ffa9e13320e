// The merges, and append_kv.
#include "bindings.h"

namespace cascadekv::python {
namespace {

void call_merge_state(Context& context, Any v_a, Any s_a, Any v_b, Any s_b, Any out, Any lse, Any lse_base) {
  const State a{context.tensor("v_a", v_a), context.tensor("s_a", s_a)};
  const State b{context.tensor("v_b", v_b), context.tensor("s_b", s_b)};
  const State result{context.tensor("out.out", out), context.tensor("out.lse", lse)};
  const LseBase base = context.lse_base(lse_base);
  context.launch([&] { merge_state(a, b, result, base, context.placement()); });
}

void call_merge_state_in_place(Context& context, Any v, Any s, Any v_other, Any s_other, Any mask,
                               Any lse_base) {
  const State state{context.tensor("v", v), context.tensor("s", s)};
  const State other{context.tensor("v_other", v_other), context.tensor("s_other", s_other)};
  const std::optional<Tensor> rows = context.optional_tensor("mask", mask);
  const LseBase base = context.lse_base(lse_base);
  context.launch([&] { merge_state_in_place(state, other, rows, base, context.placement()); });
}

void call_merge_states(Context& context, Any v, Any s, Any indptr, Any num_rows, Any out, Any lse,
                       Any lse_base) {
  const State states{context.tensor("v", v), context.tensor("s", s)};
  const State result{context.tensor("out.out", out), context.tensor("out.lse", lse)};
  MergeOptions options{.indptr = context.optional_tensor("indptr", indptr),
                       .lse_base = context.lse_base(lse_base)};
  if (nb::hasattr(num_rows, "__dlpack__")) {
    options.num_rows = context.tensor("num_rows", num_rows);
  } else if (!num_rows.is_none()) {
    options.num_rows = context.integer("num_rows", num_rows);
  }
  context.launch([&] { merge_states(states, result, options, context.placement()); });
}

std::span<const std::int64_t> host_slots(const Tensor& slots) {
  if (slots.device != Device{} || slots.dtype != DType::int64 || !slots.is_contiguous()) {
    throw TypeError("append_kv: slots is not a contiguous int64 array on the host");
  }
  return {static_cast<const std::int64_t*>(slots.data), static_cast<size_t>(slots.elements())};
}

template <bool kHasHostSlots>
void call_append_kv(Context& context, Any k_pages, Any v_pages, Any k, Any v, Any slots, Any layout,
                    Any k_scale, Any v_scale) {
  const std::array tensors{context.tensor("k_pages", k_pages), context.tensor("v_pages", v_pages),
                           context.tensor("k", k), context.tensor("v", v), context.tensor("slots", slots)};
  const Layout parsed = context.layout(layout);
  const CacheScales scales = context.scales(k_scale, v_scale);
  const auto append = [&](const auto& places) {
    context.launch([&] {
      append_kv(tensors[0], tensors[1], tensors[2], tensors[3], places, parsed, context.placement(), scales);
    });
  };
  if constexpr (kHasHostSlots) {
    append(host_slots(tensors[4]));
  } else {
    append(tensors[4]);
  }
}

}  // namespace

void bind_states(nb::module_& module) {
  define(module, "merge_state", call_merge_state);
  define(module, "merge_state_in_place", call_merge_state_in_place);
  define(module, "merge_states", call_merge_states);
  define(module, "append_kv", call_append_kv<false>);
  define(module, "append_kv_at_host_slots", call_append_kv<true>);
}

}  // namespace cascadekv::python
