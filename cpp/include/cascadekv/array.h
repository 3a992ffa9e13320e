// Memory on any device, for programs that have no framework to allocate it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>

#include "cascadekv/tensor.h"

namespace cascadekv {

/// A contiguous array. Copies of an Array share its memory.
class Array {
 public:
  /// Leaves the elements uninitialized.
  Array(std::span<const std::int64_t> shape, DType dtype, Device device);
  Array(std::initializer_list<std::int64_t> shape, DType dtype, Device device)
      : Array(std::span(shape.begin(), shape.size()), dtype, device) {}

  [[nodiscard]] const Tensor& tensor() const { return tensor_; }

 private:
  std::shared_ptr<void> memory_;
  Tensor tensor_;
};

/// Copies `source`, which may have any strides, into a new array. Waits for the devices involved.
Array to_device(const Tensor& source, Device device);

}  // namespace cascadekv
