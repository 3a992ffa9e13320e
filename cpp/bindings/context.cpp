#include "context.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <new>
#include <tuple>

namespace cascadekv::python {
namespace {

/// Python's `ascii`. A plain repr or str may hold what UTF-8 cannot encode.
std::string ascii(nb::handle value) {
  const auto escaped = nb::steal<nb::str>(PyObject_ASCII(value.ptr()));
  if (!escaped) throw nb::python_error();
  return escaped.c_str();
}

}  // namespace

Context::Context(std::string call, std::uintptr_t stream, bool orders_inputs, nb::handle device)
    : call_(std::move(call)), placement_{.stream = to_stream(stream)}, orders_inputs_(orders_inputs) {
  if (device.is_none()) return;
  const std::string quoted = ascii(nb::str(device));
  try {
    placement_.device = Device::parse(quoted.substr(1, quoted.size() - 2));
  } catch (const ValueError&) {
    rethrow_named();
  }
}

std::optional<Context> Context::following(const char* call, nb::handle array, Device device) {
  const DLPackExchangeAPI* api = exchange_api(array.type());
  if (api == nullptr) return std::nullopt;
  std::optional<Context> context(std::in_place, call, 0, true, nb::none());
  if (device.kind == DeviceKind::cuda) context->placement_.stream = current_stream(*api, device);
  context->producer_ = {array.type(), api, device};
  return context;
}

Device Context::required_device() const {
  if (!placement_.device)
    throw ValueError(call_ + ": device is None, expected 'cpu', 'cuda[:n]' or 'vulkan[:n]'");
  return *placement_.device;
}

Tensor Context::tensor(const char* name, nb::handle array) {
  static const nb::handle own_type =
      nb::object(nb::module_::import_("cascadekv._array").attr("Array")).release();
  if (array.type().is(own_type)) return borrow_own(array);
  const std::optional<Tensor> direct = borrow_directly(name, array);
  return direct ? *direct : borrow_capsule(name, array);
}

std::optional<Tensor> Context::optional_tensor(const char* name, nb::handle array) {
  return array.is_none() ? std::nullopt : std::optional(tensor(name, array));
}

CacheScales Context::scales(nb::handle k_scale, nb::handle v_scale) {
  const auto scale = [&](const char* name, nb::handle value) -> Scale {
    if (value.is_none()) return {};
    if (!PyFloat_Check(value.ptr()) && nb::hasattr(value.type(), "__dlpack__")) return tensor(name, value);
    double number = 0;
    if (!nb::try_cast(value, number)) throw TypeError(complaint(name, value, "a number or a float32 array"));
    return number;
  };
  return {scale("k_scale", k_scale), scale("v_scale", v_scale)};
}

/// Not through DLPack, which cannot name a Vulkan device.
Tensor Context::borrow_own(nb::handle array) const {
  static const nb::handle memory = PyUnicode_InternFromString("_memory");
  const Tensor view = nb::cast<const Array&>(array.attr(memory)).tensor();
  if (orders_inputs_ && view.device.kind == DeviceKind::cuda)
    order_streams(view.device, {}, placement_.stream);
  return view;
}

/// The fast way, for torch tensors outside autograd. Anything unusual is left to the other, which explains
/// it.
std::optional<Tensor> Context::borrow_directly(const char* name, nb::handle array) {
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  if (!array.type().is(producer_.type)) producer_ = {array.type(), exchange_api(array.type())};
  const DLPackExchangeAPI* api = producer_.api;
  if (api == nullptr || !nb::getattr(array, requires_grad, nb::none()).is(Py_False)) return std::nullopt;
  DLTensor borrowed{};
  if (api->dltensor_from_py_object_no_sync(array.ptr(), &borrowed) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const Tensor view = view_of(name, borrowed);
  if (orders_inputs_ && view.device.kind == DeviceKind::cuda && view.device != producer_.ordered_on) {
    order_streams(view.device, current_stream(*api, view.device), placement_.stream);
    producer_.ordered_on = view.device;
  }
  return view;
}

Tensor Context::borrow_capsule(const char* name, nb::handle array) {
  static const nb::handle lend =
      nb::object(nb::module_::import_("cascadekv._frameworks").attr("lend")).release();
  const auto [capsule, true_dtype, is_immutable, follows_streams] =
      nb::cast<std::tuple<nb::object, nb::object, bool, bool>>(lend(
          call_, name, array, reinterpret_cast<std::uintptr_t>(placement_.stream.handle), orders_inputs_));
  std::optional<Unwrapped> lent = unwrap(capsule);
  if (!lent) throw TypeError(call_ + ": " + name + ".__dlpack__ did not return a DLPack 1.x capsule");
  if ((lent->flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0) {
    throw TypeError(call_ + ": " + name +
                    " was copied by its own __dlpack__, expected an array to use in place");
  }
  capsules_.push_back(capsule);
  if (!true_dtype.is_none()) lent->tensor.dtype = to_dlpack(dtype(name, true_dtype));
  Tensor view = view_of(name, lent->tensor);
  view.read_only = is_immutable || (lent->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  if (!follows_streams) unordered_device_ = view.device;
  return view;
}

Tensor Context::view_of(const char* name, const DLTensor& tensor) const {
  const std::optional<DType> dtype = dtype_from(tensor.dtype);
  if (!dtype) {
    throw TypeError(
        call_ + ": " + name + " has dtype " + name_of(tensor.dtype) +
        ", expected float16, bfloat16 or float32 for data, float8_e4m3fn for a cache, int32 or int64 for "
        "indices, or a bool mask");
  }
  const std::optional<Device> device = device_from(tensor.device);
  if (!device) {
    throw ValueError(call_ + ": " + name + " is on DLPack device type " +
                     std::to_string(tensor.device.device_type) + ", expected host or CUDA memory");
  }
  if (tensor.ndim > Tensor::kMaxRank) {
    throw ValueError(call_ + ": " + name + " has " + std::to_string(tensor.ndim) +
                     " axes, expected at most " + std::to_string(Tensor::kMaxRank));
  }
  Tensor view{.data = static_cast<char*>(tensor.data) + tensor.byte_offset,
              .dtype = *dtype,
              .device = *device,
              .rank = tensor.ndim};
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    view.shape[axis] = tensor.shape[axis];
    view.strides[axis] = tensor.strides == nullptr ? 0 : tensor.strides[axis];
  }
  if (tensor.strides == nullptr) {
    view.strides = Tensor::contiguous(nullptr, *dtype, std::span(view.shape).first(view.rank)).strides;
  }
  return view;
}

void Context::rethrow_named() const {
  const std::string prefix = call_ + ": ";
  const auto named = [&](const std::string& what) { return what.starts_with(prefix) ? what : prefix + what; };
  try {
    throw;
  } catch (const TypeError& error) {
    throw TypeError(named(error.what()));
  } catch (const ValueError& error) {
    throw ValueError(named(error.what()));
  } catch (const DeviceError& error) {
    throw DeviceError(named(error.what()));
  } catch (const MemoryError& error) {
    throw MemoryError(named(error.what()));
  } catch (const std::bad_alloc&) {
    throw MemoryError(named("the host has too little memory"));
  }
}

std::string Context::complaint(const char* name, nb::handle value, std::string_view expected) const {
  return call_ + ": " + name + " is " + ascii(value) + ", expected " + std::string(expected);
}

std::int64_t Context::integer(const char* name, nb::handle value) const {
  const nb::object index = nb::steal(PyBool_Check(value.ptr()) ? nullptr : PyNumber_Index(value.ptr()));
  if (!index) {
    PyErr_Clear();
    throw TypeError(complaint(name, value, "an integer"));
  }
  std::int64_t result = 0;
  if (!nb::try_cast(index, result)) throw ValueError(complaint(name, value, "an integer that fits 64 bits"));
  return result;
}

std::optional<std::int64_t> Context::optional_integer(const char* name, nb::handle value) const {
  return value.is_none() ? std::nullopt : std::optional(integer(name, value));
}

std::optional<double> Context::optional_real(const char* name, nb::handle value) const {
  if (value.is_none()) return std::nullopt;
  double result = 0;
  if (!nb::try_cast(value, result)) throw TypeError(complaint(name, value, "a number"));
  return result;
}

template <typename Exception, typename Option>
Option Context::choice(const char* name, nb::handle value,
                       std::initializer_list<std::pair<std::string_view, Option>> options) const {
  if (std::string_view given; nb::try_cast(value, given)) {
    for (const auto& [word, option] : options) {
      if (word == given) return option;
    }
  }
  std::string words;
  for (const auto& option : options)
    words += (words.empty() ? "'" : " or '") + std::string(option.first) + "'";
  throw Exception(complaint(name, value, words));
}

DType Context::dtype(const char* name, nb::handle value) const {
  const auto named = [](DType dtype) { return std::pair(cascadekv::name_of(dtype), dtype); };
  return choice<TypeError>(
      name, value,
      {named(DType::float16), named(DType::bfloat16), named(DType::float32), named(DType::float8_e4m3fn),
       named(DType::boolean), named(DType::int32), named(DType::int64)});
}

Layout Context::layout(nb::handle value) const {
  return choice<ValueError, Layout>(
      "layout", value, {{"NHD", Layout::nhd}, {"HND", Layout::hnd}, {"packed4", Layout::packed4}});
}

LseBase Context::lse_base(nb::handle value) const {
  return choice<ValueError, LseBase>("lse_base", value, {{"e", LseBase::e}, {"2", LseBase::two}});
}

Share Context::share(nb::handle value) const {
  return choice<ValueError, Share>(
      "share", value, {{"auto", Share::automatic}, {"always", Share::always}, {"off", Share::off}});
}

}  // namespace cascadekv::python
