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

Backend& Call::backend() const { return backend_for(device_); }

void Call::dtype(Argument argument, std::initializer_list<DType> allowed) const {
  if (std::ranges::find(allowed, argument.tensor.dtype) != allowed.end()) return;
  fail<TypeError>(argument.name, " has dtype ", name_of(argument.tensor.dtype), ", expected ",
                  alternatives(allowed, name_of));
}

void Call::floating(Argument argument) const {
  dtype(argument, {DType::float16, DType::bfloat16, DType::float32});
}

void Call::check_view(Argument argument, const Axes& axes) const {
  const auto& [name, tensor] = argument;
  if (tensor.device != device_ && !(takes_host_arrays_ && tensor.device == Device{})) {
    fail(name, " is on ", tensor.device.name(), ", but ", anchor_, " is on ", device_.name(),
         "; put them on one device");
  }
  if (!axes.matches(tensor)) fail(name, " has shape ", shape_of(tensor), ", expected ", axes.to_string());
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

void Call::check_apart(Argument argument, bool is_written) const {
  const auto& [name, tensor] = argument;
  const Reach reach(tensor);
  Extent* own = nullptr;
  for (Extent& other : std::span(extents_).first(extent_count_)) {
    if (other.name == name) {
      own = &other;
    } else if ((is_written || other.is_written) && reach.begin < other.end && other.begin < reach.end() &&
               tensor.device == other.tensor->device && overlap(tensor, *other.tensor)) {
      fail(is_written ? name : other.name, " overlaps ", is_written ? other.name : name,
           ", expected memory of its own to write to");
    }
  }
  if (own == nullptr) own = &extents_.at(extent_count_++);
  *own = {name, &tensor, reach.begin, reach.end(), is_written || own->is_written};
}

void Call::input(Argument argument, const Axes& axes) const {
  check_view(argument, axes);
  if (argument.tensor.elements() > 0) check_apart(argument, false);
}

void Call::output(Argument argument, const Axes& axes) const {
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

IndexView Call::indices(Argument argument, const Axes& axes) const {
  dtype(argument, {DType::int32, DType::int64});
  input(argument, axes);
  return {placed(argument.tensor).data, argument.tensor.dtype == DType::int64};
}

const Tensor& Call::place_host_array(const Tensor& tensor, bool is_written) const {
  if (!host_arrays_) host_arrays_ = std::make_unique<HostArrays>(device_);
  try {
    return host_arrays_->place(tensor, is_written);
  } catch (const MemoryError& error) {
    fail<MemoryError>(error.what());
  }
}

Device resolve_for(std::string_view call, Device device) {
  try {
    return resolve(device);
  } catch (const DeviceError& error) {
    throw DeviceError(text(call, ": ", error.what()));
  }
}

RowsView rows_view(const Tensor& tensor, bool is_batched, bool has_heads) {
  const int rows = is_batched ? 1 : 0;
  return {.data = tensor.data,
          .batch_stride = is_batched ? stride_of(tensor, 0) : 0,
          .row_stride = stride_of(tensor, rows),
          .head_stride = has_heads ? stride_of(tensor, rows + 1) : 0,
          .batch_rows = is_batched ? static_cast<int32_t>(tensor.shape[rows]) : 0,
          .dtype = tensor.dtype};
}

}  // namespace cascadekv
