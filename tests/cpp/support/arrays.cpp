#include "support/arrays.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace cascadekv::test {
namespace {

size_t bytes_in(const Tensor& tensor) { return tensor.elements() * size_of(tensor.dtype); }

/// Repeats the first element over all of a contiguous tensor.
void repeat_first(const Tensor& tensor) {
  constexpr size_t kCachedBytes = 1 << 18;
  char* data = address(tensor, {});
  const size_t total = bytes_in(tensor);
  for (size_t done = size_of(tensor.dtype); done < total;) {
    const size_t step = std::min({done, total - done, kCachedBytes});
    std::memcpy(data + done, data, step);
    done += step;
  }
}

}  // namespace

Buffer array_of(const Values& values, const Shape& shape, DType dtype, Device device) {
  const Buffer array(shape, dtype);
  if (array.elements() == 0) return moved_to(array, device);
  const Tensor shares = reshaped(array, {std::ssize(values), array.elements() / std::ssize(values)});
  for (int64_t index = 0; index < std::ssize(values); ++index) fill(select(shares, 0, index), values[index]);
  return moved_to(array, device);
}

Values values_of(const Tensor& tensor) {
  const Buffer packed = copy_to(tensor, kHost);
  const Tensor flat = reshaped(packed, {packed.elements()});
  Values values(flat.elements());
  for (int64_t index = 0; index < flat.elements(); ++index) values[index] = get(flat, {index});
  return values;
}

bool same_bits(const Tensor& first, const Tensor& second) {
  return bytes_in(first) == bytes_in(second) &&
         std::memcmp(copy_to(first, kHost).data, copy_to(second, kHost).data, bytes_in(first)) == 0;
}

Tensor select(const Tensor& tensor, int axis, int64_t index) {
  Tensor part = tensor.slice(axis, index, index + 1);
  --part.rank;
  for (int later = axis; later < part.rank; ++later) {
    part.shape[later] = part.shape[later + 1];
    part.strides[later] = part.strides[later + 1];
  }
  return part;
}

Tensor transposed(Tensor tensor, int first, int second) {
  std::swap(tensor.shape[first], tensor.shape[second]);
  std::swap(tensor.strides[first], tensor.strides[second]);
  return tensor;
}

Tensor reshaped(const Tensor& contiguous, const Shape& shape) {
  const Tensor view = Tensor::contiguous(contiguous.data, contiguous.dtype, shape, contiguous.device);
  if (!contiguous.is_contiguous() || view.elements() != contiguous.elements()) {
    throw std::logic_error("reshaped needs a contiguous tensor with as many elements as the shape");
  }
  return view;
}

Tensor read_only(Tensor tensor) {
  tensor.read_only = true;
  return tensor;
}

void fill(const Tensor& tensor, double value) {
  if (tensor.elements() == 0) return;
  if (tensor.is_contiguous()) {
    set(tensor, {}, value);
    repeat_first(tensor);
    return;
  }
  for (int64_t index = 0; index < tensor.shape[0]; ++index) fill(select(tensor, 0, index), value);
}

void assign(const Tensor& target, const Tensor& source) {
  if (target.is_contiguous() && source.is_contiguous()) {
    std::memcpy(target.data, source.data, bytes_in(target));
    return;
  }
  for (int64_t index = 0; index < target.shape[0]; ++index) {
    assign(select(target, 0, index), select(source, 0, index));
  }
}

Result Result::blank(const Shape& shape, DType dtype, Device device) {
  return {filled(kNan, shape, dtype, device),
          filled(kNan, Shape(shape.begin(), shape.end() - 1), DType::float32, device)};
}

bool Result::is_blank() const {
  const auto is_nan = [](double value) { return std::isnan(value); };
  return std::ranges::all_of(values_of(out), is_nan) && std::ranges::all_of(values_of(lse), is_nan);
}

}  // namespace cascadekv::test
