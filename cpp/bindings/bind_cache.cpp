// KVCache, its sequences and its steps.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "run_options.h"

namespace cascadekv::python {
namespace {

using namespace nb::literals;
using AnyTuple = nb::typed<nb::tuple, nb::any, nb::ellipsis>;

/// `memory_owner` is None, or the array type of the framework whose allocator is to hold the pool.
KVCache make_cache(Any layers, Any kv_heads, Any head_dim, Any v_head_dim, Any latent, Any dtype, Any device,
                   Any page_size, Any min_pages, Any max_pages, Any kv_dtype, Any k_scale, Any v_scale,
                   Any memory_owner) {
  Context context("KVCache");
  const DLPackExchangeAPI* exchange = exchange_api(memory_owner);
  const CacheOptions options{
      .layers = context.integer("layers", layers),
      .kv_heads = context.integer("kv_heads", kv_heads),
      .head_dim = context.integer("head_dim", head_dim),
      .dtype = context.dtype("dtype", dtype, kDataTypes),
      .page_size = context.integer("page_size", page_size),
      .min_pages = context.integer("min_pages", min_pages),
      .max_pages = context.optional_integer("max_pages", max_pages),
      .kv_dtype = kv_dtype.is_none()
                      ? std::nullopt
                      : std::optional(context.dtype("kv_dtype", kv_dtype, "float8_e4m3fn or the dtype")),
      .scales = {context.scale("k_scale", k_scale), context.scale("v_scale", v_scale)},
      .allocator = exchange == nullptr ? nullptr : std::make_shared<ExchangeAllocator>(exchange),
      .v_head_dim = context.optional_integer("v_head_dim", v_head_dim),
      .latent = context.flag("latent", latent)};
  const Device place = context.device(device);
  return context.in_core([&] { return KVCache(options, place); });
}

Sequence& sequence_from(const Context& context, Any value, std::int64_t index = -1) {
  if (nb::isinstance<Sequence>(value)) return nb::cast<Sequence&>(value);
  const std::string name = index < 0 ? "sequence" : "sequences[" + std::to_string(index) + "]";
  throw TypeError(context.unexpected(name, value, "a sequence from create or fork"));
}

Step extend(KVCache& cache, const nb::typed<nb::list, Sequence>& sequences, const Integers& counts) {
  const Context context("KVCache.extend");
  std::vector<Sequence*> members;
  members.reserve(sequences.size());
  for (const Any member : sequences) members.push_back(&sequence_from(context, member, std::ssize(members)));
  return context.in_core([&] { return cache.extend(members, span_of(counts)); });
}

nb::object attend(Step& step, Any layer, Any q, Any keys, Any values, Any window, Any stream,
                  const nb::kwargs& run_options) {
  Context context("Step.attend", "q", q, nb::none(), stream);
  const std::int64_t index = context.integer("layer", layer);
  const std::optional<std::int64_t> width = context.optional_integer("window", window);
  const Tensor k = context.input("k", keys);
  const std::optional<Tensor> v = context.optional_input("v", values);
  return run_attention(
      context, run_options, step.v_head_dim(), [&](const Output& output, const RunOptions& options) {
        return step.attend(index, context.anchor(), k, v, output, width, options, context.stream());
      });
}

AnyTuple hand_over(Step& step) {
  StepTable table = Context("Step.hand_over").in_core([&] { return step.hand_over(); });
  return nb::make_tuple(to_numpy(std::move(table.indptr)), to_numpy(std::move(table.indices)),
                        to_numpy(std::move(table.lengths)), to_numpy(std::move(table.slots)));
}

/// A DLPack array of a tensor, which keeps `owner` alive.
nb::object shared_array(const std::optional<Tensor>& tensor, nb::handle owner) {
  if (!tensor) return nb::none();
  const std::vector<std::size_t> shape(tensor->shape.begin(), tensor->shape.begin() + tensor->rank);
  const DLDataType dtype = to_dlpack(tensor->dtype);
  const DLDevice device = to_dlpack(tensor->device);
  return nb::cast(nb::ndarray<nb::array_api>(tensor->data, shape.size(), shape.data(), owner,
                                             tensor->strides.data(), {dtype.code, dtype.bits, dtype.lanes},
                                             device.device_type, device.device_id));
}

AnyTuple arrays(const KVCache& cache, Any layer) {
  const Context context("KVCache.arrays");
  const std::int64_t index = context.integer("layer", layer);
  if (cache.device().kind == DeviceKind::vulkan) {
    throw ValueError(
        "KVCache.arrays: DLPack cannot name a Vulkan device, expected a cache on the CPU or CUDA");
  }
  auto owned = std::make_unique<LayerArrays>(context.in_core([&] { return cache.arrays(index); }));
  const nb::capsule owner(owned.get(), [](void* held) noexcept { delete static_cast<LayerArrays*>(held); });
  const LayerArrays& kept = *owned.release();
  return nb::make_tuple(shared_array(kept.k_pages, owner), shared_array(kept.v_pages, owner),
                        shared_array(kept.k_scale, owner), shared_array(kept.v_scale, owner));
}

void bind_sequence(nb::module_& module) {
  const auto copy = [](const Sequence& sequence) {
    return Context("KVCache.fork").in_core([&] { return sequence.fork(); });
  };
  nb::class_<Sequence> sequence(
      module, "Sequence",
      "A handle on the tokens of one sequence. They are freed by `KVCache.free`, or when "
      "the handle is dropped.\n\nA copy of the handle is a fork.");
  sequence.def("__copy__", copy)
      .def("__deepcopy__", [copy](const Sequence& self, Any /*memo*/) { return copy(self); })
      .def("__repr__", [](const Sequence& self) {
        const auto length = Context("Sequence").in_core([&] { return self.length(); });
        return length ? "<sequence of " + std::to_string(*length) + " tokens>" : "<freed sequence>";
      });
}

}  // namespace

void bind_cache(nb::module_& module) {
  bind_sequence(module);
  nb::class_<Step>(module, "Step")
      .def("attend", attend, required("layer"), required("q"), required("k"), required("v"),
           optional("window"), optional("stream"), "run_options"_a)
      .def("hand_over", hand_over);
  nb::class_<PageCounts>(module, "PageCounts")
      .def_ro("used", &PageCounts::used)
      .def_ro("saved", &PageCounts::saved)
      .def_ro("cached", &PageCounts::cached)
      .def_ro("allocated", &PageCounts::allocated);

  nb::class_<KVCache>(module, "KVCache")
      .def(
          "create",
          [](KVCache& cache, const Integers& tokens) {
            return Context("KVCache.create").in_core([&] { return cache.create(span_of(tokens)); });
          },
          "tokens"_a)
      .def(
          "fork",
          [](KVCache& cache, Any sequence, Any n) {
            const Context context("KVCache.fork");
            const Sequence& parent = sequence_from(context, sequence);
            const std::int64_t count = context.integer("n", n);
            return context.in_core([&] { return cache.fork(parent, count); });
          },
          required("sequence"), required("n"))
      .def(
          "length",
          [](const KVCache& cache, Any sequence) {
            const Context context("KVCache.length");
            const Sequence& measured = sequence_from(context, sequence);
            return context.in_core([&] { return cache.length(measured); });
          },
          required("sequence"))
      .def(
          "truncate",
          [](KVCache& cache, Any sequence, Any length) {
            const Context context("KVCache.truncate");
            Sequence& shortened = sequence_from(context, sequence);
            const std::int64_t kept = context.integer("length", length);
            context.in_core([&] { cache.truncate(shortened, kept); });
          },
          required("sequence"), required("length"))
      .def(
          "free",
          [](KVCache& cache, Any sequence) {
            const Context context("KVCache.free");
            Sequence& freed = sequence_from(context, sequence);
            context.in_core([&] { cache.free(freed); });
          },
          required("sequence"))
      .def("extend", extend, "sequences"_a, "counts"_a)
      .def(
          "trim",
          [](KVCache& cache, Any window) {
            const Context context("KVCache.trim");
            const std::int64_t reach = context.integer("window", window);
            context.in_core([&] { cache.trim(reach); });
          },
          required("window"))
      .def(
          "reserve",
          [](KVCache& cache, Any pages) {
            const Context context("KVCache.reserve");
            const std::int64_t count = context.integer("pages", pages);
            context.in_core([&] { cache.reserve(count); });
          },
          required("pages"))
      .def(
          "remember",
          [](KVCache& cache, Any sequence, const Integers& tokens) {
            const Context context("KVCache.remember");
            const Sequence& indexed = sequence_from(context, sequence);
            context.in_core([&] { cache.remember(indexed, span_of(tokens)); });
          },
          required("sequence"), "tokens"_a)
      .def("forget", [](KVCache& cache) { Context("KVCache.forget").in_core([&] { cache.forget(); }); })
      .def("arrays", arrays, required("layer"))
      .def(
          "pool_moves",
          [](const KVCache& cache) { return Context("KVCache").in_core([&] { return cache.pool_moves(); }); })
      .def("is_fitting_scales",
           [](const KVCache& cache) {
             return Context("KVCache").in_core([&] { return cache.is_fitting_scales(); });
           })
      .def("pages",
           [](const KVCache& cache) { return Context("KVCache").in_core([&] { return cache.pages(); }); });
  module.def("make_cache", make_cache, nb::kw_only(), required("layers"), required("kv_heads"),
             required("head_dim"), required("v_head_dim"), required("latent"), required("dtype"),
             required("device"), required("page_size"), required("min_pages"), required("max_pages"),
             required("kv_dtype"), required("k_scale"), required("v_scale"), required("memory_owner"));
}

}  // namespace cascadekv::python
