// Trees of tokens, and both passes of attention over them.
#include "bindings.h"
#include "run_options.h"

namespace cascadekv::python {
namespace {

using namespace nb::literals;

TreeOptions read_options(Context& context, Any window, Any scale, Any softcap, Any sinks) {
  const auto real = [&](const char* name, Any value) {
    return value.is_none() ? std::nullopt : std::optional(context.real(name, value));
  };
  return {.window = context.optional_integer("window", window),
          .scale = real("scale", scale),
          .softcap = real("softcap", softcap),
          .sinks = context.optional_input("sinks", sinks),
          .allocator = context.allocator()};
}

nb::object call_forward(Any q, Any keys, Any values, const Tree& tree, Any window, Any scale, Any softcap,
                        Any sinks, Any return_lse, Any device, Any stream) {
  Context context("tree_attention", "q", q, device, stream);
  const Tensor k = context.input("k", keys);
  const Tensor v = context.input("v", values);
  const TreeOptions options = read_options(context, window, scale, softcap, sinks);
  const Wanted wanted{.has_lse = context.flag("return_lse", return_lse)};
  const Results results = attention_results(context, wanted, dim_of(v, Layout::nhd));
  KernelChoice kernel;
  context.launch([&] {
    kernel = tree_attention(context.anchor(), k, v, tree, results.output, options, context.placement());
  });
  context.warn_of(kernel);
  return context.returned(results);
}

nb::typed<nb::tuple, nb::any, nb::ellipsis> call_backward(Any q, Any keys, Any values, const Tree& tree,
                                                          Any out, Any lse, Any grad_out, Any grad_lse,
                                                          Any window, Any scale, Any softcap, Any sinks,
                                                          Any deterministic, Any stream) {
  Context context("tree_attention_backward", "q", q, nb::none(), stream);
  const Tensor k = context.input("k", keys);
  const Tensor v = context.input("v", values);
  const State state{context.input("state.out", out), context.input("state.lse", lse)};
  const Output grad_output{context.input("grad_out", grad_out), context.optional_input("grad_lse", grad_lse)};
  TreeOptions options = read_options(context, window, scale, softcap, sinks);
  options.deterministic = context.flag("deterministic", deterministic);
  const Results grad_q = context.result_like("q", context.anchor());
  const Results grad_k = context.result_like("k", k);
  const Results grad_v = context.result_like("v", v);
  Gradients gradients{grad_q.output.out, grad_k.output.out, grad_v.output.out};
  std::optional<Results> grad_sinks;
  if (options.sinks)
    gradients.sinks = grad_sinks.emplace(context.result_like("sinks", *options.sinks)).output.out;
  KernelChoice kernel;
  context.launch([&] {
    kernel = tree_attention_backward(context.anchor(), k, v, tree, state, grad_output, gradients, options,
                                     context.placement());
  });
  context.warn_of(kernel);
  return nb::make_tuple(context.returned(grad_q), context.returned(grad_k), context.returned(grad_v),
                        grad_sinks ? context.returned(*grad_sinks) : nb::none());
}

}  // namespace

void bind_tree(nb::module_& module) {
  nb::class_<Tree>(module, "Tree", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](Tree* tree, const Integers& lengths, const Integers& parents) {
            new (tree)
                Tree(Context("Tree").in_core([&] { return Tree(span_of(lengths), span_of(parents)); }));
          },
          "lengths"_a, "parents"_a)
      .def("positions", [](const Tree& tree) { return to_numpy(tree.positions()); });
  module.def("tree_attention", call_forward, required("q"), required("k"), required("v"), "tree"_a,
             nb::kw_only(), required("window"), required("scale"), required("softcap"), required("sinks"),
             required("return_lse"), optional("device"), optional("stream"));
  module.def("tree_attention_backward", call_backward, required("q"), required("k"), required("v"), "tree"_a,
             required("out"), required("lse"), required("grad_out"), required("grad_lse"), nb::kw_only(),
             required("window"), required("scale"), required("softcap"), required("sinks"),
             required("deterministic"), optional("stream"));
}

}  // namespace cascadekv::python
