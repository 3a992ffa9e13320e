#include "api/call.h"

#include <algorithm>

#include "api/overlap.h"
#include "api/registry.h"
#include "api/strided.h"

namespace cascadekv {
namespace {

std::string shape_of(const Tensor& tensor) {
  std::string shape = "[";
  for (int axis = 0; axis < tensor.rank; ++axis) shape += text(axis == 0 ? "" : ", ", tensor.shape[axis]);
  return shape + "]";
}

}  // namespace

bool Axes::matches(const Tensor& tensor) const {
  if (tensor.rank != rank_) return false;
  for (int axis = 0; axis < rank_; ++axis) {
    const int64_t expected = axes_[axis].size;
    if (tensor.shape[axis] < 0 || (expected != Axis::kAny && expected != tensor.shape[axis])) return false;
  }
  return true;
}

std::string Axes::to_string() const {
  std::string shape = "[";
  for (int axis = 0; axis < rank_; ++axis) {
    shape += text(axis == 0 ? "" : ", ", axes_[axis].name);
    if (axes_[axis].size != Axis::kAny) shape += text('=', axes_[axis].size);
  }
  return shape + "]";
}

Call::Call(std::string_view name, Argument anchor, const Placement& placement)
    : Call(name, anchor.tensor.device, anchor.name) {
  takes_host_arrays_ = placement.device && placement.device->kind == DeviceKind::vulkan;
  if (!placement.device) return;
  const Device asked = *placement.device;
  if (takes_host_arrays_ && device_ == Device{}) {
    device_ = resolve_for(name, asked);
    anchor_ = "the call";
  }
  if (asked.kind == device_.kind && (asked.index == Device::kCurrent || asked.index == device_.index)) return;
  fail("device is ", resolve_for(name, asked).name(), ", but ", anchor.name, " is on ", device_.name(),
       "; move the arrays or leave device out");
}

Backend& Call::backend() const {
  Backend& backend = backend_for(device_);
  report_earlier_errors(name_, backend);
  return backend;
}

void Call::dtype(Argument argument, std::initializer_list<DType> allowed) const {
  if (std::ranges::find(allowed, argument.tensor.dtype) != allowed.end()) return;
  fail<TypeError>(argument.name, " has dtype ", name_of(argument.tensor.dtype), ", expected ",
                  alternatives(allowed, name_of));
}

void Call::floating(Argument argument) const {
  dtype(argument, {DType::float16, DType::bfloat16, DType::float32});
}

void Call::shape(Argument argument, const Axes& axes) const {
  if (axes.matches(argument.tensor)) return;
  fail(argument.name, " has shape ", shape_of(argument.tensor), ", expected ", axes.to_string());
}

void Call::check_view(Argument argument, const Axes& axes) const {
  const auto& [name, tensor] = argument;
  if (tensor.device != device_ && !(takes_host_arrays_ && tensor.device == Device{})) {
    fail(name, " is on ", tensor.device.name(), ", but ", anchor_, " is on ", device_.name(),
         "; put them on one device");
  }
  shape(argument, axes);
  if (tensor.elements() == 0) return;
  const int last = tensor.rank - 1;
  if (last >= 0 && tensor.shape[last] > 1 && tensor.strides[last] != 1) {
    fail(name, " has stride ", tensor.strides[last], " on its last axis, expected 1; pass a contiguous copy");
  }
  if (tensor.data == nullptr) fail(name, " has no data: its address is null");
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0) {
    fail(name, " has an address that is not a multiple of its element size; pass an aligned copy");
  }
}

void Call::check_apart(Argument argument, bool is_written) {
  const auto& [name, tensor] = argument;
  const ByteRange range(tensor);
  Extent* own = nullptr;
  for (Extent& other : std::span(extents_).first(extent_count_)) {
    if (other.name == name) {
      own = &other;
    } else if ((is_written || other.is_written) && range.begin < other.end && other.begin < range.end() &&
               tensor.device == other.tensor->device && std::pair(other.name, name) != may_overlap_ &&
               overlap(tensor, *other.tensor)) {
      fail(is_written ? name : other.name, " overlaps ", is_written ? other.name : name,
           ", expected memory of its own to write to");
    }
  }
  if (own == nullptr) own = &extents_.at(extent_count_++);
  *own = {name, &tensor, range.begin, range.end(), is_written || own->is_written};
}

void Call::input(Argument argument, const Axes& axes) {
  check_view(argument, axes);
  if (argument.tensor.elements() > 0) check_apart(argument, false);
}

void Call::output(Argument argument, const Axes& axes) {
  check_view(argument, axes);
  const auto& [name, tensor] = argument;
  if (tensor.read_only) fail(name, " is read-only, expected an array that can be written");
  if (tensor.elements() == 0) return;
  constexpr const char* kNeed = ", expected an element of its own for each result";
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] == 0) {
      fail(name, " is broadcast along axis ", axis, kNeed);
    }
  }
  if (overlaps_itself(tensor)) fail(name, " has strides that overlap", kNeed);
  check_apart(argument, true);
}

int32_t Call::extent(Argument argument, int axis, int64_t limit) const {
  const int64_t size = argument.tensor.shape[axis];
  if (size > limit) fail(argument.name, " has size ", size, " on axis ", axis, ", the limit is ", limit);
  return static_cast<int32_t>(size);
}

int32_t Call::within(std::string_view name, int64_t value, int64_t least, int64_t most) const {
  if (value < least || value > most) fail(name, " is ", value, ", expected ", least, " to ", most);
  return static_cast<int32_t>(value);
}

void Call::indices(Argument argument, const Axes& axes) {
  dtype(argument, {DType::int32, DType::int64});
  input(argument, axes);
}

Device resolve_for(std::string_view call, Device device) {
  try {
    return resolve(device);
  } catch (const DeviceError& error) {
    throw DeviceError(text(call, ": ", error.what()));
  }
}

}  // namespace cascadekv
