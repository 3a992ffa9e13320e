// Call contexts, devices and memory.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings.h"

namespace cascadekv::python {
namespace {

using namespace nb::literals;

/// (shape, dtype, device)
nb::tuple summary_of(const Tensor& tensor) {
  nb::list shape;
  for (int axis = 0; axis < tensor.rank; ++axis) shape.append(tensor.shape[axis]);
  return nb::make_tuple(nb::tuple(shape), name_of(tensor.dtype), tensor.device.name());
}

Array call_empty(const Context& context, const nb::tuple& sizes, Any dtype) {
  std::vector<std::int64_t> shape;
  for (const nb::handle size : sizes) shape.push_back(context.integer("a size in shape", size));
  const DType element = context.dtype("dtype", dtype);
  const Device device = context.required_device();
  return context.in_core([&] { return Array(shape, element, device); });
}

Array call_to_device(Context& context, Any array) {
  const Tensor source = context.tensor("array", array);
  const Device device = context.required_device();
  return context.in_core([&] { return to_device(source, device); });
}

/// `strides` and `offset` count elements.
Array view_of(const Array& array, const std::vector<std::int64_t>& shape,
              const std::vector<std::int64_t>& strides, std::int64_t offset) {
  const Tensor& whole = array.tensor();
  Tensor part = Tensor::contiguous(static_cast<char*>(whole.data) + offset * size_of(whole.dtype),
                                   whole.dtype, shape, whole.device);
  for (int axis = 0; axis < part.rank; ++axis) part.strides[axis] = strides.at(axis);
  return array.view(part);
}

void bind_memory(nb::module_& module) {
  nb::class_<Array>(module, "Memory")
      .def("summary", [](const Array& array) { return summary_of(array.tensor()); })
      .def("strides",
           [](const Array& array) {
             const Tensor& tensor = array.tensor();
             return std::vector(tensor.strides.begin(), tensor.strides.begin() + tensor.rank);
           })
      .def("view", view_of)
      .def("dlpack_device",
           [](const Array& array) {
             const DLDevice device = to_dlpack(exported_tensor(array).device);
             return std::pair<int, int>(device.device_type, device.device_id);
           })
      .def("export", export_array)
      .def("order_after",
           [](const Array& array, std::uintptr_t stream) {
             order_streams(array.tensor().device, to_stream(stream), {});
           })
      .def("order_before", [](const Array& array, std::uintptr_t stream) {
        order_streams(array.tensor().device, {}, to_stream(stream));
      });

  define(module, "empty", call_empty);
  define(module, "to_device", call_to_device);
}

void call_set_num_threads(const Context& context, Any count) {
  const std::int64_t threads = context.integer("count", count);
  context.in_core([&] {
    if (!std::in_range<int>(threads)) {
      throw ValueError("count is " + std::to_string(threads) + ", expected an integer that fits 32 bits");
    }
    set_num_threads(static_cast<int>(threads));
  });
}

void bind_devices(nb::module_& module) {
  module.def("devices", [] {
    nb::list found;
    for (const DeviceInfo& info : devices()) {
      found.append(nb::make_tuple(info.device.name(), info.description, info.capabilities));
    }
    return found;
  });
  module.def("missing_backends", [] {
    nb::list missing;
    for (const MissingBackend& backend : missing_backends())
      missing.append(nb::make_tuple(backend.name, backend.reason));
    return missing;
  });
  module.def("current_stream", [](nb::handle type, int index) -> std::optional<std::uintptr_t> {
    const DLPackExchangeAPI* api = exchange_api(type);
    if (api == nullptr) return std::nullopt;
    return reinterpret_cast<std::uintptr_t>(current_stream(*api, {DeviceKind::cuda, index}).handle);
  });
  module.def("synchronize", [](const Context& context) {
    const Device device = context.required_device();
    context.in_core([&] { synchronize(device, context.placement().stream); });
  });
  define(module, "set_num_threads", call_set_num_threads);
  module.def("get_num_threads", get_num_threads);
}

}  // namespace

void bind_runtime(nb::module_& module) {
  nb::class_<Context>(module, "Context")
      .def(nb::init<std::string, std::uintptr_t, bool, nb::handle>(), "call"_a, "stream"_a, "orders_inputs"_a,
           "device"_a.none())
      .def("summary", [](Context& context, const char* name, nb::handle array) {
        return summary_of(context.tensor(name, array));
      });
  bind_memory(module);
  bind_devices(module);
}

}  // namespace cascadekv::python
