// Devices, the library's own memory, and the link to the framework adapters.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings.h"

namespace cascadekv::python {
namespace {

using namespace nb::literals;
using Sizes = std::vector<std::int64_t>;

Array call_empty(const nb::typed<nb::tuple, nb::object, nb::ellipsis>& sizes, Any dtype, Any device) {
  const Context context("empty");
  Sizes shape;
  for (const Any size : sizes) shape.push_back(context.integer("a size in shape", size));
  const DType element =
      context.dtype("dtype", dtype, "float16, bfloat16, float32, float8_e4m3fn, bool, int32 or int64");
  const Device place = context.device(device);
  return context.in_core([&] { return Array(shape, element, place); });
}

Array call_to_device(Any array, Any device) {
  Context context("to_device", nb::int_(0));  // The copy waits for every stream, so none needs ordering.
  const Device place = context.device(device);
  context.refuse_capture(place);
  const Tensor source = context.input("array", array);
  context.refuse_capture(source.device);
  return context.in_core([&] { return to_device(source, place); });
}

/// `strides` and `offset` count elements.
Array view_of(const Array& array, const Sizes& shape, const Sizes& strides, std::int64_t offset) {
  const Tensor& whole = array.tensor();
  Tensor part = Tensor::contiguous(static_cast<char*>(whole.data) + offset * size_of(whole.dtype),
                                   whole.dtype, shape, whole.device);
  for (int axis = 0; axis < part.rank; ++axis) part.strides[axis] = strides.at(axis);
  return array.view(part);
}

void bind_memory(nb::module_& module) {
  const auto by_axis = [](const Tensor& tensor, const auto& values) {
    return Sizes(values.begin(), values.begin() + tensor.rank);
  };
  nb::class_<Array>(module, "Memory")
      .def_prop_ro("shape", [=](const Array& array) { return by_axis(array.tensor(), array.tensor().shape); })
      .def_prop_ro("strides",
                   [=](const Array& array) { return by_axis(array.tensor(), array.tensor().strides); })
      .def_prop_ro("dtype", [](const Array& array) { return cascadekv::name_of(array.tensor().dtype); })
      .def_prop_ro("device", [](const Array& array) { return array.tensor().device.name(); })
      .def("view", view_of, "shape"_a, "strides"_a, "offset"_a)
      .def("dlpack_device",
           [](const Array& array) {
             const DLDevice device = to_dlpack(exported_tensor(array).device);
             return std::pair<int, int>(device.device_type, device.device_id);
           })
      .def("export", export_array, nb::kw_only(), "is_versioned"_a, "is_copy"_a = false, "as_bits"_a = false)
      .def(
          "order_before",
          [](const Array& array, std::uintptr_t stream) {
            order_streams(array.tensor().device, {}, to_stream(stream));
          },
          "stream"_a);
  module.def("empty", call_empty, "shape"_a, required("dtype"), required("device"));
  module.def("to_device", call_to_device, required("array"), required("device"));
}

void call_set_num_threads(Any count) {
  const Context context("set_num_threads");
  const std::int64_t threads = context.integer("count", count);
  if (!std::in_range<int>(threads))
    throw ValueError(context.unexpected("count", count, "an integer that fits 32 bits"));
  context.in_core([&] { set_num_threads(static_cast<int>(threads)); });
}

void call_synchronize(Any device) {
  const Context context("synchronize");
  const Device place = context.device(device);
  context.refuse_capture(place);
  context.in_core([&] { synchronize(place); });
}

void bind_devices(nb::module_& module) {
  module.def("devices", [] {
    std::vector<std::tuple<std::string, std::string, std::vector<std::string>>> found;
    for (const DeviceInfo& info : devices())
      found.emplace_back(info.device.name(), info.description, info.capabilities);
    return found;
  });
  module.def("missing_backends", [] {
    std::vector<std::pair<std::string, std::string>> missing;
    for (const MissingBackend& backend : missing_backends())
      missing.emplace_back(backend.name, backend.reason);
    return missing;
  });
  module.def(
      "current_stream",
      [](nb::handle array_type, int index) -> std::optional<std::uintptr_t> {
        const DLPackExchangeAPI* exchange = exchange_api(array_type);
        if (exchange == nullptr) return std::nullopt;
        return reinterpret_cast<std::uintptr_t>(current_stream(*exchange, {DeviceKind::cuda, index}).handle);
      },
      "array_type"_a, "index"_a);
  module.def(
      "is_capturing",
      [](int index, std::uintptr_t stream) {
        return is_capturing({DeviceKind::cuda, index}, to_stream(stream));
      },
      "index"_a, "stream"_a);
  module.def("synchronize", call_synchronize, required("device"));
  module.def("set_num_threads", call_set_num_threads, required("count"));
  module.def("get_num_threads", get_num_threads);
}

}  // namespace

void bind_runtime(nb::module_& module) {
  using Hook = nb::typed<nb::callable, nb::ellipsis, nb::object>;
  module.def(
      "connect",
      [](const Hook& framework_for, const Hook& lend, const Hook& stream_handle, const Hook& stream_for,
         const Hook& capturing_stream, const Hook& release_cached_memory, const Hook& dtype_name,
         const Hook& state, const Hook& array_type) {
        hooks() = {framework_for,         lend,       stream_handle, stream_for, capturing_stream,
                   release_cached_memory, dtype_name, state,         array_type};
      },
      nb::kw_only(), "framework_for"_a, "lend"_a, "stream_handle"_a, "stream_for"_a, "capturing_stream"_a,
      "release_cached_memory"_a, "dtype_name"_a, "state"_a, "array_type"_a);
  bind_memory(module);
  bind_devices(module);
}

}  // namespace cascadekv::python
