// Checks the arguments of one public call. Every message names the call and the argument.
#pragma once

#include <array>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "cascadekv/errors.h"
#include "cascadekv/tensor.h"
#include "contract/backend.h"
#include "contract/text.h"

namespace cascadekv {

inline constexpr int64_t kMaxHeads = 1 << 16;

struct Axis {
  static constexpr int64_t kAny = -1;

  const char* name = "";
  int64_t size = kAny;
};

/// The shape that a tensor should have.
class Axes {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): a braced list of axes is a shape.
  Axes(std::initializer_list<Axis> axes = {}) {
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

  [[nodiscard]] std::string_view name() const { return name_; }
  [[nodiscard]] Device device() const { return device_; }
  /// Throws what an earlier kernel on the device has reported.
  [[nodiscard]] Backend& backend() const;

  template <typename Exception = ValueError, typename... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Exception(text(name_, ": ", parts...));
  }

  void dtype(Argument argument, std::initializer_list<DType> allowed) const;
  void floating(Argument argument) const;
  void shape(Argument argument, const Axes& axes) const;
  /// Checks the device, shape, last stride and alignment, and that no output overlaps another argument.
  /// An argument that is both read and written goes by one name.
  void input(Argument argument, const Axes& axes);
  void output(Argument argument, const Axes& axes);
  /// Exempts one pair of arguments from that, before the second is checked.
  void allow_overlap(std::string_view first, std::string_view second) { may_overlap_ = {first, second}; }
  void indices(Argument argument, const Axes& axes);
  /// The size of one axis, which must be within `limit`.
  [[nodiscard]] int32_t extent(Argument argument, int axis, int64_t limit = kMaxCount) const;
  [[nodiscard]] int32_t within(std::string_view name, int64_t value, int64_t least, int64_t most) const;

 private:
  /// An argument that has elements, and the addresses that it lies between.
  struct Extent {
    std::string_view name;
    const Tensor* tensor;
    const char* begin;
    const char* end;
    bool is_written;
  };
  static constexpr int kMostArguments = 16;

  void check_view(Argument argument, const Axes& axes) const;
  void check_apart(Argument argument, bool is_written);

  std::string_view name_;
  std::string_view anchor_;
  Device device_;
  bool takes_host_arrays_;
  std::array<Extent, kMostArguments> extents_{};
  int extent_count_ = 0;
  std::pair<std::string_view, std::string_view> may_overlap_;
};

/// `resolve`, with the name of the call in its error.
Device resolve_for(std::string_view call, Device device);

}  // namespace cascadekv
