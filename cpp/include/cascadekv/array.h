// Memory on any device, for programs that have no framework to allocate it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>

#include "cascadekv/tensor.h"

namespace cascadekv {

/// Copies and views of an Array share its memory.
class Array {
 public:
  /// A contiguous array, whose elements are not initialized.
  Array(std::span<const std::int64_t> shape, DType dtype, Device device);
  Array(std::initializer_list<std::int64_t> shape, DType dtype, Device device)
      : Array(std::span(shape.begin(), shape.size()), dtype, device) {}

  [[nodiscard]] const Tensor& tensor() const { return tensor_; }
  /// An array of `part`, which lies within tensor(), as its slices do.
  [[nodiscard]] Array view(const Tensor& part) const;
  /// The same memory as the host sees it, if it can. Synchronize the device before touching it.
  [[nodiscard]] std::optional<Tensor> on_host() const;

 private:
  std::shared_ptr<void> memory_;
  Tensor tensor_;
};

/// Copies `source`, which may have any strides, into a new array. Waits for the devices involved.
Array to_device(const Tensor& source, Device device);

}  // namespace cascadekv
