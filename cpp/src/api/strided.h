// The memory that a tensor with any strides takes up, and copies between it and row-major order.
#pragma once

#include <cstddef>

#include "cascadekv/tensor.h"

namespace cascadekv {

inline std::size_t bytes_in(const Tensor& tensor) { return tensor.elements() * size_of(tensor.dtype); }

/// From a tensor's lowest byte to its highest, gaps included. It must have elements.
struct ByteRange {
  explicit ByteRange(const Tensor& tensor);

  char* begin;
  std::size_t bytes;

  [[nodiscard]] char* end() const { return begin + bytes; }
  /// The same tensor, once the whole range has been copied to `moved`.
  [[nodiscard]] Tensor moved_to(void* moved, Device device, Tensor tensor) const;
};

/// Tensors here are on the host, and have elements.
void pack(const Tensor& source, char* packed);
/// Writes the bytes of `after` that differ from `before`, and touches no others.
void copy_changes(const char* before, const char* after, char* target, size_t bytes);
/// The same from two packed copies of `target`.
void unpack_changes(const char* before, const char* after, const Tensor& target);

}  // namespace cascadekv
