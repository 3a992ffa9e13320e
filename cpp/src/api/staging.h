// Makes checked tensors reachable by a call's device. Only the host arrays of a Vulkan call need anything:
// each is imported in place, or else copied there and back.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "cascadekv/tensor.h"

namespace cascadekv {

class Staging {
 public:
  explicit Staging(Device device) : device_(device) {}

  const Tensor& input(const Tensor& tensor) {
    return tensor.device == device_ ? tensor : stage(tensor, false);
  }
  /// An output is uploaded too, since a call may leave parts of it as they are.
  const Tensor& output(const Tensor& tensor) {
    return tensor.device == device_ ? tensor : stage(tensor, true);
  }
  /// Waits for the call's work if that uses host memory or has results for it, and brings them back.
  void finish();

 private:
  enum class Method : std::uint8_t { empty, imported, mirrored, packed };

  struct HostArray {
    Tensor host;
    Tensor staged;
    std::shared_ptr<void> memory;
    Method method;
    /// Of a copied output. Only the bytes that differ from these are written back, because another thread or
    /// process may be writing the rest, such as other slots of a cache.
    std::vector<char> uploaded{};
  };

  const Tensor& stage(const Tensor& host, bool is_written);
  [[nodiscard]] HostArray place(const Tensor& host) const;
  void upload(HostArray& array, bool is_written) const;

  Device device_;
  std::list<HostArray> arrays_;
};

}  // namespace cascadekv
