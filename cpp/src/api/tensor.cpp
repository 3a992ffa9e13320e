#include "cascadekv/tensor.h"

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv {

std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::float16: return "float16";
    case DType::bfloat16: return "bfloat16";
    case DType::float32: return "float32";
    case DType::boolean: return "bool";
    case DType::int32: return "int32";
    case DType::int64: return "int64";
    case DType::float8_e4m3fn: return "float8_e4m3fn";
  }
  return "unknown";
}

Tensor Tensor::contiguous(void* data, DType dtype, std::span<const std::int64_t> shape, Device device) {
  if (shape.size() > kMaxRank) {
    throw ValueError(text("shape has ", shape.size(), " axes, expected at most ", kMaxRank));
  }
  Tensor tensor{.data = data, .dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  std::int64_t bytes = size_of(dtype);
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = bytes / size_of(dtype);
    if (shape[axis] < 0 || __builtin_mul_overflow(bytes, shape[axis], &bytes)) {
      throw ValueError(
          text("shape[", axis, "] is ", shape[axis], ", expected sizes >= 0 and under 2^63 bytes"));
    }
  }
  return tensor;
}

std::int64_t Tensor::elements() const {
  std::int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

bool Tensor::is_contiguous() const {
  std::int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != stride) return elements() == 0;
    stride *= shape[axis];
  }
  return true;
}

Tensor Tensor::slice(int axis, std::int64_t begin, std::int64_t end) const {
  if (axis < 0 || axis >= rank)
    throw ValueError(text("Tensor::slice: axis is ", axis, ", but the rank is ", rank));
  if (begin < 0 || end < begin || end > shape[axis]) {
    throw ValueError(text("Tensor::slice: [", begin, ", ", end, ") is not within [0, ", shape[axis], ")"));
  }
  Tensor part = *this;
  part.data = static_cast<char*>(data) + begin * strides[axis] * size_of(dtype);
  part.shape[axis] = end - begin;
  return part;
}

}  // namespace cascadekv
