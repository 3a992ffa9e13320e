#include "context.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <new>

#include "bindings.h"

namespace cascadekv::python {
namespace {

/// The fields of `_frameworks.adapter.Loan`.
struct LoanFields {
  nb::handle capsule = interned("capsule");
  nb::handle stream = interned("stream");
  nb::handle dtype = interned("dtype");
  nb::handle is_read_only = interned("is_read_only");
};

Stream stream_from(const nb::object& handle) { return to_stream(nb::cast<std::uintptr_t>(handle)); }

}  // namespace

Context::Context(const char* call, Any stream) : Scalars(call), is_stream_given_(!stream.is_none()) {
  if (is_stream_given_) placement_.stream = stream_from(hooks().stream_handle(call, stream));
}

Context::Context(const char* call, const char* anchor_name, Any anchor, Any device, Any stream)
    : Context(call, stream) {
  anchor_name_ = anchor_name;
  anchor_array_ = anchor;
  producer_ = Producer::of(anchor);
  if (!device.is_none()) placement_.device = this->device(device);

  // The stream has to be known before an adapter lends an array, but a plain tensor can be read first.
  const DLPackExchangeAPI* exchange = producer_.exchange;
  if (const auto plain = exchange == nullptr ? std::nullopt : borrow_plain_tensor(*exchange, anchor)) {
    anchor_ = view_of(anchor_name, *plain);
  } else {
    if (!is_stream_given_) placement_.stream = stream_from(hooks().stream_for(call, anchor_name, anchor));
    anchor_ = borrow_through_adapter(anchor_name, anchor);
  }
  if (exchange == nullptr || anchor_.device.kind != DeviceKind::cuda) return;
  const Stream current = current_stream(*exchange, anchor_.device);
  if (!is_stream_given_) placement_.stream = current;
  if (placement_.stream == current) allocator_.emplace(exchange);
}

Tensor Context::input(const char* name, Any array) { return borrow(name, array, Producer::of(array)); }

std::optional<Tensor> Context::optional_input(const char* name, Any array) {
  return array.is_none() ? std::nullopt : std::optional(input(name, array));
}

void Context::will_write(const Producer& producer, Any array) {
  if (!producer.write_hook.is_none()) written_.at(written_[0].second ? 1 : 0) = {producer.write_hook, array};
}

Tensor Context::output(const char* name, Any array) {
  const Producer producer = Producer::of(array);
  const Tensor view = borrow(name, array, producer);
  will_write(producer, array);
  return view;
}

const Tensor& Context::written_anchor() {
  will_write(producer_, anchor_array_);
  return anchor_;
}

Scale Context::scale(const char* name, Any value) {
  if (value.is_none()) return {};
  if (!PyFloat_Check(value.ptr()) && nb::hasattr(value.type(), "__dlpack__")) return input(name, value);
  double number = 0;
  if (!nb::try_cast(value, number)) throw TypeError(unexpected(name, value, "a number or a float32 array"));
  return number;
}

/// With a stream of the caller's choice, the inputs are ready on it.
void Context::follow(Device device, Stream producers) const {
  if (is_stream_given_ || producers == stream()) return;
  in_core([&] { order_streams(device, producers, stream()); });
}

Tensor Context::borrow(const char* name, Any array, const Producer& producer) {
  const auto plain =
      producer.exchange == nullptr ? std::nullopt : borrow_plain_tensor(*producer.exchange, array);
  const Tensor view = plain ? view_of(name, *plain) : borrow_through_adapter(name, array);
  const bool shares_stream = producer.exchange == producer_.exchange && view.device == anchor_.device;
  if (plain && view.device.kind == DeviceKind::cuda && !shares_stream) {
    follow(view.device, current_stream(*producer.exchange, view.device));
  }
  return view;
}

/// Not through DLPack, which cannot name a Vulkan device.
Tensor Context::borrow_own_array(Any array) {
  static const nb::handle memory = interned("_memory");
  const Tensor view = nb::cast<const Array&>(loans_.emplace_back(array.attr(memory))).tensor();
  if (view.device.kind == DeviceKind::cuda) follow(view.device, {});
  return view;
}

Tensor Context::borrow_through_adapter(const char* name, Any array) {
  if (nb::isinstance(array, hooks().array_type)) return borrow_own_array(array);
  static const LoanFields fields;
  const nb::object loan =
      hooks().lend(call(), name, array, reinterpret_cast<std::uintptr_t>(stream().handle));
  const nb::object producers = loan.attr(fields.stream);
  std::optional<Unwrapped> lent = unwrap(loans_.emplace_back(loan.attr(fields.capsule)));
  if (!lent) throw TypeError(message(name) + ".__dlpack__ did not return a DLPack 1.x capsule");
  if ((lent->flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0) {
    throw TypeError(message(name) + " was copied by its own __dlpack__, expected an array to use in place");
  }
  if (const nb::object true_dtype = loan.attr(fields.dtype); !true_dtype.is_none()) {
    lent->tensor.dtype = to_dlpack(dtype(name, true_dtype, kCacheTypes));
  }
  Tensor view = view_of(name, lent->tensor);
  view.read_only =
      nb::cast<bool>(loan.attr(fields.is_read_only)) || (lent->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  if (producers.is_none()) {
    unordered_device_ = view.device;
  } else if (view.device.kind == DeviceKind::cuda) {
    follow(view.device, stream_from(producers));
  }
  return view;
}

Tensor Context::view_of(const char* name, const DLTensor& tensor) const {
  const std::optional<DType> dtype = dtype_from(tensor.dtype);
  if (!dtype) {
    throw TypeError(
        message(name) + " has dtype " + name_of(tensor.dtype) +
        ", expected float16, bfloat16 or float32 for data, float8_e4m3fn for a cache, int32 or int64 for "
        "indices, or a bool mask");
  }
  const std::optional<Device> device = device_from(tensor.device);
  if (!device) {
    throw ValueError(message(name) + " is on DLPack device type " +
                     std::to_string(tensor.device.device_type) + ", expected host or CUDA memory");
  }
  if (tensor.ndim > Tensor::kMaxRank) {
    throw ValueError(message(name) + " has " + std::to_string(tensor.ndim) + " axes, expected at most " +
                     std::to_string(Tensor::kMaxRank));
  }
  void* data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  const std::span<const std::int64_t> shape(tensor.shape, tensor.ndim);
  Tensor view{.data = data, .dtype = *dtype, .device = *device, .rank = tensor.ndim};
  if (tensor.strides == nullptr) {
    view = Tensor::contiguous(data, *dtype, shape, *device);
  } else {
    std::ranges::copy(shape, view.shape.begin());
    std::copy_n(tensor.strides, tensor.ndim, view.strides.begin());
  }
  return view;
}

nb::object Context::allocate(std::span<const std::int64_t> shape, DType dtype) const {
  const bool has_own_stream = is_stream_given_ && anchor_.device.kind == DeviceKind::cuda;
  const nb::object owner =
      has_own_stream ? nb::cast(reinterpret_cast<std::uintptr_t>(stream().handle)) : nb::none();
  return framework().attr("empty")(to_tuple(shape), cascadekv::name_of(dtype), anchor_.device.name(), owner);
}

Results Context::results(const Wanted& wanted, std::span<const std::int64_t> shape, const char* name) {
  const auto& [out, out_dtype, has_lse] = wanted;
  const DType asked = out_dtype.is_none() ? anchor_.dtype : dtype("out_dtype", out_dtype, kDataTypes);
  const auto named = [](DType dtype) { return std::string(cascadekv::name_of(dtype)); };
  Results results{.output = {}, .values = nb::borrow(out), .lse = {}, .is_new = out.is_none()};
  if (results.is_new) {
    if (asked != anchor_.dtype && asked != DType::float32) {
      throw TypeError(message("out_dtype is ") + named(asked) + ", expected float32 or " + anchor_name_ +
                      "'s dtype, " + named(anchor_.dtype));
    }
    results.values = allocate(shape, asked);
    if (has_lse) results.lse = allocate(shape.first(shape.empty() ? 0 : shape.size() - 1), DType::float32);
  } else if (nb::isinstance<nb::tuple>(out) != has_lse ||
             (has_lse && (nb::len(out) != 2 || out[1].is_none()))) {
    throw TypeError(message("out is a ") + class_name(out) + ", expected " +
                    (has_lse ? "a State(out, lse)" : "an array, or return_lse=True with a State"));
  } else if (has_lse) {
    results.values = out[0];
    results.lse = out[1];
  }
  const auto view = results.is_new ? &Context::input : &Context::output;
  results.output.out = (this->*view)(name, results.values);
  if (has_lse) results.output.lse = (this->*view)("out.lse", results.lse);
  if (!out_dtype.is_none() && asked != results.output.out.dtype) {
    throw TypeError(message("out has dtype ") + named(results.output.out.dtype) + ", but out_dtype is " +
                    named(asked));
  }
  return results;
}

Results Context::result_like(const char* name, const Tensor& like) {
  const nb::object array = allocate(std::span(like.shape).first(like.rank), like.dtype);
  return {.output = {input(name, array)}, .values = array, .lse = {}, .is_new = true};
}

nb::object Context::returned(const Results& results) const {
  const auto finished = [&](const nb::object& array) {
    return results.is_new && producer_.exchange == nullptr ? framework().attr("adopt")(array) : array;
  };
  return results.lse ? hooks().state(finished(results.values), finished(results.lse))
                     : finished(results.values);
}

void Context::refuse_capture(Device device) const {
  if (device.kind == DeviceKind::cuda && !hooks().capturing_stream(Device::kCurrent).is_none()) {
    throw ValueError(message("a CUDA graph is being captured, and this call has to wait for the device"));
  }
}

void Context::warn_of(const KernelChoice& kernel) const {
  if (kernel.fallback_cause.empty()) return;
  const std::string warning = message(kernel.fallback_cause) + ", so the call takes the much slower '" +
                              std::string(kernel.family) + "' kernel";
  if (PyErr_WarnEx(performance_warning().ptr(), warning.c_str(), 2) != 0) throw nb::python_error();
}

void Context::rethrow_named() const {
  const auto named = [&](const std::string& what) {
    return what.starts_with(message("")) ? what : message(what);
  };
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

}  // namespace cascadekv::python
