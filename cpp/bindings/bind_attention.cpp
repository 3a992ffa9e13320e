// Plans and the one-shot attention calls.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace cascadekv::python {
namespace {

using Integers = nb::ndarray<const std::int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

/// (indptr, indices, lengths, page_size, requests). Only an explicit level has `requests`.
using HostTable = std::tuple<Integers, Integers, Integers, nb::object, std::optional<Integers>>;

std::span<const std::int32_t> span_of(const Integers& integers) { return {integers.data(), integers.size()}; }

/// A Batch with the arrays that it points into, from (tables, q_lens).
class HostBatch {
 public:
  HostBatch(const Context& context, const nb::tuple& packed)
      : tables_(nb::cast<std::vector<HostTable>>(packed[0])),
        q_lens_(nb::cast<std::optional<Integers>>(packed[1])) {
    for (const auto& [indptr, indices, lengths, page_size, requests] : tables_) {
      const PageTable table{span_of(indptr), span_of(indices), span_of(lengths),
                            context.integer("page_size", page_size)};
      if (requests) {
        levels_.push_back({table, span_of(*requests)});
      } else {
        plain_ = table;
      }
    }
  }

  [[nodiscard]] Batch view() const {
    Batch batch{std::span<const Level>(levels_)};
    if (plain_) batch.table = *plain_;
    if (q_lens_) batch.q_lens = span_of(*q_lens_);
    return batch;
  }

 private:
  std::vector<HostTable> tables_;
  std::optional<Integers> q_lens_;
  std::optional<PageTable> plain_;
  std::vector<Level> levels_;
};

std::optional<Capacity> capacity_of(const Context& context, Any packed) {
  if (packed.is_none()) return std::nullopt;
  return Capacity{context.integer("capacity.requests", packed[0]),
                  context.integer("capacity.rows", packed[1]),
                  context.integer("capacity.table_entries", packed[2])};
}

/// From (causal, window, share, num_splits, kv_dtype, batch_invariant, capacity).
PlanOptions plan_options(const Context& context, const nb::tuple& packed) {
  const Any kv_dtype = packed[4];
  return {.causal = nb::cast<bool>(packed[0]),
          .window = context.optional_integer("window", packed[1]),
          .share = context.share(packed[2]),
          .num_splits = context.optional_integer("num_splits", packed[3]),
          .kv_dtype = kv_dtype.is_none() ? std::nullopt : std::optional(context.dtype("kv_dtype", kv_dtype)),
          .batch_invariant = nb::cast<bool>(packed[5]),
          .capacity = capacity_of(context, packed[6])};
}

/// From (q, k, v, out, lse, layout, scale, softcap, sinks, mask, lse_base, k_scale, v_scale).
struct RunArguments {
  RunArguments(Context& context, const nb::tuple& packed, bool is_paged)
      : q(context.tensor("q", packed[0])),
        k(context.tensor(is_paged ? "k_pages" : "k", packed[1])),
        v(context.tensor(is_paged ? "v_pages" : "v", packed[2])),
        output{context.tensor("out", packed[3]), context.optional_tensor("out.lse", packed[4])},
        options{.layout = context.layout(packed[5]),
                .scale = context.optional_real("scale", packed[6]),
                .softcap = context.optional_real("softcap", packed[7]),
                .sinks = context.optional_tensor("sinks", packed[8]),
                .mask = context.optional_tensor("mask", packed[9]),
                .lse_base = context.lse_base(packed[10]),
                .scales = context.scales(packed[11], packed[12])} {}

  Tensor q;
  Tensor k;
  Tensor v;
  Output output;
  RunOptions options;
};

Plan call_plan(const Context& context, const nb::tuple& batch, Any q_heads, Any kv_heads, Any head_dim,
               Any dtype, const nb::tuple& planning) {
  const HostBatch host(context, batch);
  const HeadShape heads{context.integer("q_heads", q_heads), context.integer("kv_heads", kv_heads),
                        context.integer("head_dim", head_dim), context.dtype("dtype", dtype)};
  const PlanOptions options = plan_options(context, planning);
  const Device device = context.required_device();
  return context.in_core(
      [&] { return Plan(host.view(), heads, device, options, context.placement().stream); });
}

void run_plan(Plan& plan, Context& context, const nb::tuple& running) {
  const RunArguments run(context, running, true);
  context.launch([&] { plan.run(run.q, run.k, run.v, run.output, run.options, context.placement().stream); });
}

/// Saves Python the making of a context. Returns false, having done nothing, if that cannot be saved.
bool run_plan_directly(Plan& plan, const nb::tuple& running) {
  std::optional<Context> context = Context::following("Plan.run", running[0], plan.device());
  if (context) run_plan(plan, *context, running);
  return context.has_value();
}

void update_plan(Plan& plan, const Context& context, const nb::tuple& batch) {
  const HostBatch host(context, batch);
  context.launch([&] { plan.update(host.view(), context.placement().stream); });
}

nb::tuple describe_plan(const Plan& plan) {
  const Description description = plan.describe();
  nb::list nodes;
  for (const NodeDescription& node : description.nodes) {
    nodes.append(nb::make_tuple(node.parent, node.start, node.tokens, node.requests, node.splits));
  }
  return nb::make_tuple(nodes, description.work_items, description.partial_states, description.bytes_read,
                        description.bytes_read_unshared);
}

void call_paged_attention(Context& context, const nb::tuple& batch, const nb::tuple& planning,
                          const nb::tuple& running) {
  const HostBatch host(context, batch);
  const PlanOptions options = plan_options(context, planning);
  const RunArguments run(context, running, true);
  context.launch([&] {
    paged_attention(run.q, run.k, run.v, host.view(), run.output, options, run.options, context.placement());
  });
}

void call_attention(Context& context, const nb::tuple& planning, const nb::tuple& running) {
  const PlanOptions options = plan_options(context, planning);
  const RunArguments run(context, running, false);
  context.launch(
      [&] { attention(run.q, run.k, run.v, run.output, options, run.options, context.placement()); });
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def("run", run_plan)
      .def("run_directly", run_plan_directly)
      .def("update", update_plan)
      .def("describe", describe_plan)
      .def("device", [](const Plan& plan) { return plan.device().name(); });
  define(module, "plan", call_plan);
  module.def("paged_attention", call_paged_attention);
  module.def("attention", call_attention);
}

}  // namespace cascadekv::python
