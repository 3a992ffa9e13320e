// Arrays on any device, and access to the elements of those on the host.
#pragma once

#include <initializer_list>
#include <utility>
#include <vector>

#include "cascadekv/cascadekv.h"
#include "support/floats.h"

namespace cascadekv::test {

using std::int32_t;
using std::int64_t;
using Shape = std::vector<int64_t>;
using Index = std::initializer_list<int64_t>;  ///< Axes that it leaves out are at 0.
using Values = std::vector<double>;

inline constexpr Device kHost{};

/// A tensor that keeps its memory alive. Copies share it.
class Buffer : public Tensor {
 public:
  explicit Buffer(Array array) : Tensor(array.tensor()), owner_(std::move(array)) {}
  Buffer(const Shape& extents, DType type) : Buffer(Array(extents, type, kHost)) {}

 private:
  Array owner_;
};

inline Buffer copy_to(const Tensor& source, Device device) { return Buffer(to_device(source, device)); }
/// Like copy_to, but a buffer that is there already is not copied.
inline Buffer moved_to(const Buffer& source, Device device) {
  return source.device == device ? source : copy_to(source, device);
}

inline Shape shape_of(const Tensor& tensor) {
  return {tensor.shape.begin(), tensor.shape.begin() + tensor.rank};
}

/// Each value fills an equal share of the elements, in row-major order.
Buffer array_of(const Values& values, const Shape& shape, DType dtype, Device device = kHost);
inline Buffer filled(double value, const Shape& shape, DType dtype, Device device = kHost) {
  return array_of({value}, shape, dtype, device);
}
/// The elements of a tensor on any device, in row-major order.
Values values_of(const Tensor& tensor);
/// Whether two tensors, on any devices, hold the same bytes in row-major order.
bool same_bits(const Tensor& first, const Tensor& second);

/// Views. `select` drops the axis.
Tensor select(const Tensor& tensor, int axis, int64_t index);
Tensor transposed(Tensor tensor, int first, int second);
Tensor reshaped(const Tensor& contiguous, const Shape& shape);
Tensor read_only(Tensor tensor);

inline char* address(const Tensor& tensor, Index index) {
  int64_t offset = 0;
  int axis = 0;
  for (const int64_t position : index) offset += position * tensor.strides[axis++];
  return static_cast<char*>(tensor.data) + offset * size_of(tensor.dtype);
}

/// These four take host tensors only, with any strides.
inline double get(const Tensor& tensor, Index index) {
  return read_element(address(tensor, index), tensor.dtype);
}
inline void set(const Tensor& tensor, Index index, double value) {
  write_element(address(tensor, index), tensor.dtype, value);
}
void fill(const Tensor& tensor, double value);
void assign(const Tensor& target, const Tensor& source);

/// An attention state that owns its memory.
struct Result {
  Buffer out;
  Buffer lse;

  static Result copied_from(const State& state) {
    return {copy_to(state.out, kHost), copy_to(state.lse, kHost)};
  }
  /// NaN throughout, so that an element which a call leaves out shows. `shape` is that of `out`.
  static Result blank(const Shape& shape, DType dtype, Device device);
  [[nodiscard]] Result on(Device device) const { return {moved_to(out, device), moved_to(lse, device)}; }
  [[nodiscard]] State state() const { return {out, lse}; }
  [[nodiscard]] Output output() const { return {out, lse}; }
  [[nodiscard]] bool is_blank() const;
};

}  // namespace cascadekv::test
