#include "api/strided.h"

#include <cstring>

namespace cascadekv {
namespace {

using std::int64_t;

/// Calls visit(address, offset in row-major order, bytes) for each run of elements that are adjacent in both.
template <typename Visit>
void for_each_run(const Tensor& tensor, Visit visit) {
  const int64_t element = size_of(tensor.dtype);
  int outer_axes = tensor.rank;
  int64_t run = 1;
  while (outer_axes > 0 && tensor.strides[outer_axes - 1] == run) run *= tensor.shape[--outer_axes];
  const int64_t runs = tensor.elements() / run;
  for (int64_t index = 0; index < runs; ++index) {
    int64_t offset = 0;
    int64_t rest = index;
    for (int axis = outer_axes - 1; axis >= 0; --axis) {
      offset += rest % tensor.shape[axis] * tensor.strides[axis];
      rest /= tensor.shape[axis];
    }
    visit(static_cast<char*>(tensor.data) + offset * element, index * run * element, run * element);
  }
}

}  // namespace

ByteRange::ByteRange(const Tensor& tensor) {
  int64_t lowest = 0;
  int64_t highest = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t extent = (tensor.shape[axis] - 1) * tensor.strides[axis] * size_of(tensor.dtype);
    (extent < 0 ? lowest : highest) += extent;
  }
  begin = static_cast<char*>(tensor.data) + lowest;
  bytes = highest - lowest + size_of(tensor.dtype);
}

Tensor ByteRange::moved_to(void* moved, Device device, Tensor tensor) const {
  tensor.data = static_cast<char*>(moved) + (static_cast<char*>(tensor.data) - begin);
  tensor.device = device;
  return tensor;
}

void pack(const Tensor& source, char* packed) {
  for_each_run(source,
               [&](char* run, int64_t offset, int64_t bytes) { std::memcpy(packed + offset, run, bytes); });
}

void copy_changes(const char* before, const char* after, char* target, size_t bytes) {
  for (size_t index = 0; index < bytes; ++index) {
    if (after[index] != before[index]) target[index] = after[index];
  }
}

void unpack_changes(const char* before, const char* after, const Tensor& target) {
  for_each_run(target, [&](char* run, int64_t offset, int64_t bytes) {
    copy_changes(before + offset, after + offset, run, bytes);
  });
}

}  // namespace cascadekv
