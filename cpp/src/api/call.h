// Checks the arguments of one public call. Every message names the call and the argument.
#pragma once

#include <array>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>

#include "api/host_arrays.h"
#include "cascadekv/errors.h"
#include "cascadekv/tensor.h"
#include "contract/arguments.h"
#include "contract/backend.h"
#include "contract/text.h"

namespace cascadekv {

struct Axis {
  static constexpr int64_t kAny = -1;

  const char* name = "";
  int64_t size = kAny;
};

/// The shape that a tensor should have.
class Axes {
 public:
  Axes(
      std::initializer_list<Axis> axes = {}) {  // NOLINT(google-explicit-constructor): a list of axes is one.
    for (const Axis& axis : axes) add(axis);
  }

  [[nodiscard]] Axes then(std::initializer_list<Axis> more) const {
    Axes longer = *this;
    for (const Axis& axis : more) longer.add(axis);
    return longer;
  }
  void add(Axis axis) { axes_[rank_++] = axis; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] bool matches(const Tensor& tensor) const;
  [[nodiscard]] std::string to_string() const;

 private:
  std::array<Axis, Tensor::kMaxRank> axes_{};
  int rank_ = 0;
};

/// A tensor and the name that the caller knows it by.
struct Argument {
  std::string_view name;
  const Tensor& tensor;
};

class Call {
 public:
  /// Runs on `device`, because that is where `anchor` is.
  Call(std::string_view name, Device device, std::string_view anchor)
      : name_(name),
        anchor_(anchor),
        device_(device),
        takes_host_arrays_(device.kind == DeviceKind::vulkan) {}
  /// Runs where `anchor` is, which must agree with the placement, unless that takes host arrays.
  Call(std::string_view name, Argument anchor, const Placement& placement);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Backend& backend() const;

  template <typename Exception = ValueError, typename... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Exception(text(name_, ": ", parts...));
  }

  void dtype(Argument argument, std::initializer_list<DType> allowed) const;
  void floating(Argument argument) const;
  /// Checks the device, shape, last stride and alignment, and that no output overlaps another argument.
  /// An argument that is both read and written goes by one name.
  void input(Argument argument, const Axes& axes) const;
  void output(Argument argument, const Axes& axes) const;
  /// The size of one axis, which must be within `limit`.
  [[nodiscard]] int32_t extent(Argument argument, int axis, int64_t limit = kMaxCount) const;
  [[nodiscard]] IndexView indices(Argument argument, const Axes& axes) const;

  /// A tensor that has passed `input` or `output`, as the device can reach it.
  [[nodiscard]] const Tensor& placed(const Tensor& tensor, bool is_written = false) const {
    return tensor.device == device_ ? tensor : place_host_array(tensor, is_written);
  }
  /// Comes after the call's work has been queued.
  void finish() const {
    if (host_arrays_) host_arrays_->finish();
  }

 private:
  /// An argument that has elements, and the addresses that it lies between.
  struct Extent {
    std::string_view name;
    const Tensor* tensor;
    const char* begin;
    const char* end;
    bool is_written;
  };
  static constexpr int kMostArguments = 12;

  void check_view(Argument argument, const Axes& axes) const;
  void check_apart(Argument argument, bool is_written) const;
  const Tensor& place_host_array(const Tensor& tensor, bool is_written) const;

  std::string_view name_;
  std::string_view anchor_;
  Device device_;
  bool takes_host_arrays_;
  mutable std::unique_ptr<HostArrays> host_arrays_;
  mutable std::array<Extent, kMostArguments> extents_{};
  mutable int extent_count_ = 0;
};

/// `resolve`, with the name of the call in its error.
Device resolve_for(std::string_view call, Device device);

/// The stride of an axis, or 0 if it has a single index and so may claim any stride.
inline int64_t stride_of(const Tensor& tensor, int axis) {
  return tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
}

/// Views [rows, heads, ...], or [batch, rows, heads, ...] if `is_batched`.
RowsView rows_view(const Tensor& tensor, bool is_batched = false, bool has_heads = true);

inline float to_log2(LseBase base) { return base == LseBase::e ? kLog2E : 1.0F; }
inline float from_log2(LseBase base) { return base == LseBase::e ? kLn2 : 1.0F; }

}  // namespace cascadekv
