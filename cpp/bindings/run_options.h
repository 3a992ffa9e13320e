// The keyword arguments that every form of attention takes. One row of kRunKeywords binds one for them all.
#pragma once

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>

#include "context.h"

namespace cascadekv::python {

struct RunArguments {
  RunOptions options;
  Wanted wanted;
};

struct RunKeyword {
  std::string_view name;
  /// Called only for a value that is not None.
  void (*read)(Context& context, Any value, RunArguments& run);
};

// clang-format off
inline constexpr auto kRunKeywords = std::to_array<RunKeyword>({
    {"layout",     [](Context& c, Any value, RunArguments& run) { run.options.layout = c.layout(value); }},
    {"scale",      [](Context& c, Any value, RunArguments& run) { run.options.scale = c.real("scale", value); }},
    {"softcap",    [](Context& c, Any value, RunArguments& run) { run.options.softcap = c.real("softcap", value); }},
    {"sinks",      [](Context& c, Any value, RunArguments& run) { run.options.sinks = c.input("sinks", value); }},
    {"alibi_slopes", [](Context& c, Any value, RunArguments& run) { run.options.alibi_slopes = c.input("alibi_slopes", value); }},
    {"mask",       [](Context& c, Any value, RunArguments& run) { run.options.mask = c.input("mask", value); }},
    {"k_scale",    [](Context& c, Any value, RunArguments& run) { run.options.scales.k = c.scale("k_scale", value); }},
    {"v_scale",    [](Context& c, Any value, RunArguments& run) { run.options.scales.v = c.scale("v_scale", value); }},
    {"lse_base",   [](Context& c, Any value, RunArguments& run) { run.options.lse_base = c.lse_base(value); }},
    {"return_lse", [](Context& c, Any value, RunArguments& run) { run.wanted.has_lse = c.flag("return_lse", value); }},
    {"out",        [](Context&,   Any value, RunArguments& run) { run.wanted.out = value; }},
    {"out_dtype",  [](Context&,   Any value, RunArguments& run) { run.wanted.out_dtype = value; }},
});
// clang-format on

/// Anything small if the array is malformed, which the core then refuses.
inline std::int64_t dim_of(const Tensor& v, Layout layout) {
  if (v.rank < 2) return 0;
  const std::int64_t last = v.shape[v.rank - 1];
  return std::min<std::int64_t>(layout == Layout::packed4 ? last * v.shape[v.rank - 2] : last, 1024);
}

inline std::int64_t dim_of(std::int64_t dim, Layout /*layout*/) { return dim; }

/// With the rows and heads of q, which is the anchor.
inline Results attention_results(Context& context, const Wanted& wanted, std::int64_t v_dim) {
  const Tensor& q = context.anchor();
  std::array shape = q.shape;
  if (q.rank > 0) shape[q.rank - 1] = v_dim;
  return context.results(wanted, std::span(shape).first(q.rank), "out");
}

inline RunArguments read_run_options(Context& context, const nb::dict& given) {
  RunArguments run;
  run.options.allocator = context.allocator();
  for (const auto [name, value] : given) {
    const auto* keyword =
        std::ranges::find(kRunKeywords, nb::cast<std::string_view>(name), &RunKeyword::name);
    if (keyword == kRunKeywords.end()) {
      throw TypeError(std::string(context.call()) + "() got an unexpected keyword argument " +
                      nb::repr(name).c_str());
    }
    if (!value.is_none()) keyword->read(context, value, run);
  }
  return run;
}

/// Runs `attend(output, options)` without the GIL, and returns what the caller asked for. The output has the
/// dim of `v`, which is that array or a number.
template <typename Attend>
nb::object run_attention(Context& context, const nb::dict& run_options, const auto& v, Attend attend) {
  RunArguments run = read_run_options(context, run_options);
  const Results results = attention_results(context, run.wanted, dim_of(v, run.options.layout));
  KernelChoice kernel;
  context.launch([&] { kernel = attend(results.output, run.options); });
  context.warn_of(kernel);
  return context.returned(results);
}

}  // namespace cascadekv::python
