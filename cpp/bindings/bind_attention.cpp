// Plans and the one-shot attention calls.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "run_options.h"
#include "stream_workspace.h"

namespace cascadekv::python {
namespace {

using namespace nb::literals;

/// A page table in host arrays. Only an explicit level has `requests`.
struct HostTable {
  Integers indptr;
  Integers indices;
  Integers lengths;
  std::int64_t page_size;
  std::optional<Integers> requests;

  [[nodiscard]] PageTable view() const {
    return {span_of(indptr), span_of(indices), span_of(lengths), page_size};
  }
};

/// A Batch with the arrays that it points into.
class HostBatch {
 public:
  HostBatch(std::vector<HostTable> tables, std::optional<Integers> q_lens)
      : tables_(std::move(tables)), q_lens_(std::move(q_lens)) {
    for (const HostTable& table : tables_) {
      if (table.requests) levels_.push_back({table.view(), span_of(*table.requests)});
    }
  }
  HostBatch(const Integers& ragged_lengths, std::optional<Integers> q_lens)
      : ragged_lengths_(ragged_lengths), q_lens_(std::move(q_lens)) {}

  [[nodiscard]] Batch view() const {
    Batch batch{std::span<const Level>(levels_)};
    if (levels_.size() < tables_.size()) batch.table = tables_.front().view();
    if (ragged_lengths_) batch.table = Ragged{span_of(*ragged_lengths_)};
    if (q_lens_) batch.q_lens = span_of(*q_lens_);
    return batch;
  }

 private:
  std::vector<HostTable> tables_;
  std::optional<Integers> ragged_lengths_;
  std::optional<Integers> q_lens_;
  std::vector<Level> levels_;
};

Capacity read_capacity(const Scalars& read, Any capacity) {
  if (!nb::isinstance<nb::tuple>(capacity) || nb::len(capacity) != 3) {
    throw TypeError(read.unexpected("capacity", capacity, "a Capacity(requests, rows, table_entries)"));
  }
  return {read.integer("capacity.requests", capacity[0]), read.integer("capacity.rows", capacity[1]),
          read.integer("capacity.table_entries", capacity[2])};
}

void read_plan_options(PlanOptions* options, const char* call, Any causal, Any window, Any share,
                       Any num_splits, Any kv_dtype, Any batch_invariant, Any capacity) {
  const Scalars read(call);
  new (options) PlanOptions{
      .causal = read.flag("causal", causal),
      .window = read.optional_integer("window", window),
      .share = read.share(share),
      .num_splits = read.optional_integer("num_splits", num_splits),
      .kv_dtype =
          kv_dtype.is_none() ? std::nullopt : std::optional(read.dtype("kv_dtype", kv_dtype, kCacheTypes)),
      .batch_invariant = read.flag("batch_invariant", batch_invariant),
      .capacity = capacity.is_none() ? std::nullopt : std::optional(read_capacity(read, capacity))};
}

struct BoundPlan {
  Plan plan;
  Producer last_producer{};  ///< Of the last run's q. An update follows its framework's current stream.
  WorkspaceClaim workspace{};
};

/// `memory_owner` is None, or the array type of the framework whose allocator is to hold the workspace.
BoundPlan make_plan(const HostBatch& batch, const PlanOptions& options, Any q_heads, Any kv_heads,
                    Any head_dim, Any v_head_dim, Any dtype, Any device, Any stream, Any memory_owner) {
  const Context context("plan", stream);
  const Device place = context.device(device);
  const HeadShape heads{context.integer("q_heads", q_heads), context.integer("kv_heads", kv_heads),
                        context.integer("head_dim", head_dim), context.dtype("dtype", dtype, kDataTypes),
                        context.optional_integer("v_head_dim", v_head_dim)};
  BoundPlan bound{
      context.in_core([&] { return Plan(batch.view(), heads, place, options, context.stream()); })};
  bound.workspace.renew(exchange_api(memory_owner), bound.plan.device(), bound.plan.run_bytes());
  return bound;
}

/// It takes the options as one dict, because unpacking them would add a tenth to its time.
nb::object run_plan(BoundPlan& bound, Any q, Any k_pages, Any v_pages, Any stream,
                    const nb::typed<nb::dict, nb::str, nb::any>& run_options) {
  Context context("Plan.run", "q", q, nb::none(), stream);
  const Tensor k = context.input("k_pages", k_pages);
  const Tensor v = context.input("v_pages", v_pages);
  WorkspaceLender lender(bound.workspace.block(), context.allocator());
  nb::object result = run_attention(context, run_options, v, [&](const Output& output, RunOptions& options) {
    if (options.allocator != nullptr) options.allocator = &lender;
    return bound.plan.run(context.anchor(), k, v, output, options, context.stream());
  });
  if (!bound.last_producer.type.is(q.type())) bound.last_producer = context.producer();
  return result;
}

void update_plan(BoundPlan& bound, const HostBatch& batch, Any stream) {
  const Device device = bound.plan.device();
  const Producer last = bound.last_producer;
  const bool follows_framework = stream.is_none() && last.type && device.kind == DeviceKind::cuda;
  const Context context("Plan.update", follows_framework ? last.framework.attr("current_stream")(device.index)
                                                         : nb::borrow(stream));
  const std::size_t bytes = context.in_core([&] {
    bound.plan.update(batch.view(), context.stream());
    return bound.plan.run_bytes();
  });
  if (last.type) bound.workspace.renew(last.exchange, device, bytes);
}

void queue_update(BoundPlan& bound, Any block_table, Any given_lengths, const std::optional<Integers>& q_lens,
                  Any stream) {
  Context context("Plan.queue_update", "block_table", block_table, nb::none(), stream);
  const Tensor lengths = context.input("lengths", given_lengths);
  std::size_t bytes = 0;
  context.launch([&] {
    bound.plan.queue_update(context.anchor(), lengths,
                            q_lens ? std::optional(span_of(*q_lens)) : std::nullopt, context.stream());
    bytes = bound.plan.run_bytes();
  });
  const Producer last = bound.last_producer;
  if (last.type) bound.workspace.renew(last.exchange, bound.plan.device(), bytes);
}

nb::typed<nb::dict, nb::str, nb::any> describe_plan(const BoundPlan& bound) {
  const Description description = Context("Plan.describe").in_core([&] { return bound.plan.describe(); });
  nb::list nodes;
  for (const NodeDescription& node : description.nodes) {
    nodes.append(nb::make_tuple(node.parent, node.start, node.tokens, node.requests, node.splits));
  }
  nb::dict fields;
  fields["nodes"] = nodes;
  fields["work_items"] = description.work_items;
  fields["partial_states"] = description.partial_states;
  fields["bytes_read"] = description.bytes_read;
  fields["bytes_read_unshared"] = description.bytes_read_unshared;
  fields["kernel"] = description.kernel;
  fields["workspace_bytes"] = description.workspace_bytes;
  return fields;
}

nb::object call_paged_attention(Any q, Any k_pages, Any v_pages, const HostBatch& batch,
                                const PlanOptions& planning, Any device, Any stream,
                                const nb::kwargs& run_options) {
  Context context("paged_attention", "q", q, device, stream);
  const Tensor k = context.input("k_pages", k_pages);
  const Tensor v = context.input("v_pages", v_pages);
  return run_attention(context, run_options, v, [&](const Output& output, const RunOptions& options) {
    return paged_attention(context.anchor(), k, v, batch.view(), output, planning, options,
                           context.placement());
  });
}

nb::object call_attention(Any q, Any keys, Any values, Any causal, Any window, Any num_splits,
                          Any batch_invariant, Any device, Any stream, const nb::kwargs& run_options) {
  Context context("attention", "q", q, device, stream);
  const Tensor k = context.input("k", keys);
  const Tensor v = context.input("v", values);
  const PlanOptions planning{.causal = context.flag("causal", causal),
                             .window = context.optional_integer("window", window),
                             .share = Share::off,
                             .num_splits = context.optional_integer("num_splits", num_splits),
                             .batch_invariant = context.flag("batch_invariant", batch_invariant)};
  return run_attention(context, run_options, v, [&](const Output& output, const RunOptions& options) {
    return attention(context.anchor(), k, v, output, planning, options, context.placement());
  });
}

}  // namespace

void bind_attention(nb::module_& module) {
  nb::class_<HostTable>(module, "Table")
      .def(nb::init<Integers, Integers, Integers, std::int64_t, std::optional<Integers>>(), "indptr"_a,
           "indices"_a, "lengths"_a, "page_size"_a, optional("requests"));
  nb::class_<HostBatch>(module, "Batch")
      .def(nb::init<std::vector<HostTable>, std::optional<Integers>>(), "tables"_a, required("q_lens"))
      .def(nb::init<const Integers&, std::optional<Integers>>(), nb::kw_only(), "ragged_lengths"_a,
           required("q_lens"));
  nb::class_<PlanOptions>(module, "PlanOptions")
      .def("__init__", read_plan_options, "call"_a, nb::kw_only(), required("causal"), required("window"),
           required("share"), required("num_splits"), required("kv_dtype"), required("batch_invariant"),
           required("capacity"));

  nb::class_<BoundPlan>(module, "Plan", nb::is_weak_referenceable())
      .def("run", run_plan, required("q"), required("k_pages"), required("v_pages"), required("stream"),
           "run_options"_a)
      .def("update", update_plan, "batch"_a, required("stream"))
      .def("queue_update", queue_update, required("block_table"), required("lengths"), required("q_lens"),
           required("stream"))
      .def("describe", describe_plan)
      .def("device", [](const BoundPlan& bound) { return bound.plan.device().name(); });
  module.def("plan", make_plan, "batch"_a, "options"_a, nb::kw_only(), required("q_heads"),
             required("kv_heads"), required("head_dim"), required("v_head_dim"), required("dtype"),
             required("device"), required("stream"), required("memory_owner"));
  module.def("paged_attention", call_paged_attention, required("q"), required("k_pages"), required("v_pages"),
             "batch"_a, "planning"_a, optional("device"), optional("stream"), "run_options"_a);
  module.def("attention", call_attention, required("q"), required("k"), required("v"), optional("causal"),
             optional("window"), optional("num_splits"), optional("batch_invariant"), optional("device"),
             optional("stream"), "run_options"_a);
}

}  // namespace cascadekv::python
