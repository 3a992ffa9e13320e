#include "cascadekv/array.h"

#include <cstring>
#include <vector>

#include "api/registry.h"

namespace cascadekv {
namespace {

size_t bytes_in(const Tensor& tensor) { return tensor.elements() * size_of(tensor.dtype); }

/// Writes the elements of a host tensor to `packed`, in row-major order.
void pack(const Tensor& source, char* packed) {
  const int64_t element = size_of(source.dtype);
  int outer_axes = source.rank;
  int64_t run = 1;  // Elements that are adjacent in both.
  while (outer_axes > 0 && source.strides[outer_axes - 1] == run) run *= source.shape[--outer_axes];
  for (int64_t index = 0; index < source.elements() / run; ++index) {
    int64_t offset = 0;
    int64_t rest = index;
    for (int axis = outer_axes - 1; axis >= 0; --axis) {
      offset += rest % source.shape[axis] * source.strides[axis];
      rest /= source.shape[axis];
    }
    std::memcpy(packed + index * run * element, static_cast<const char*>(source.data) + offset * element,
                run * element);
  }
}

/// Brings the whole address range that a device tensor spans into `storage`, and views it there.
Tensor mirror_on_host(Tensor tensor, std::vector<char>& storage) {
  int64_t lowest = 0;
  int64_t highest = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * size_of(tensor.dtype);
    (reach < 0 ? lowest : highest) += reach;
  }
  storage.resize(highest - lowest + size_of(tensor.dtype));
  backend_for(tensor.device).copy(storage.data(), static_cast<char*>(tensor.data) + lowest, storage.size());
  tensor.data = storage.data() - lowest;
  tensor.device = {};
  return tensor;
}

}  // namespace

Array::Array(std::span<const std::int64_t> shape, DType dtype, Device device)
    : tensor_(Tensor::contiguous(nullptr, dtype, shape, resolve(device))) {
  memory_ = backend_for(tensor_.device).allocate(std::max<size_t>(1, bytes_in(tensor_)));
  tensor_.data = memory_.get();
}

Array to_device(const Tensor& source, Device device) {
  Array result(std::span(source.shape).first(source.rank), source.dtype, device);
  const Tensor& target = result.tensor();
  if (source.elements() == 0) return result;
  const bool from_host = source.device == Device{};
  const bool to_host = target.device == Device{};
  if (source.is_contiguous() && (from_host || to_host)) {
    backend_for(from_host ? target.device : source.device).copy(target.data, source.data, bytes_in(source));
    return result;
  }
  std::vector<char> mirror;
  std::vector<char> packed(bytes_in(source));
  pack(from_host ? source : mirror_on_host(source, mirror), packed.data());
  backend_for(target.device).copy(target.data, packed.data(), packed.size());
  return result;
}

}  // namespace cascadekv
