// The host arrays of a call that runs on Vulkan. Each is imported in place, or else copied there and back.
#pragma once

#include <list>
#include <memory>

#include "cascadekv/tensor.h"

namespace cascadekv {

class HostArrays {
 public:
  explicit HostArrays(Device device) : device_(device) {}

  /// What stands for a checked host tensor on the device. An output goes there too, since a call may leave
  /// parts of it as they are.
  const Tensor& place(const Tensor& host, bool is_written);
  /// Waits for the call's work if that uses host memory or has results for it, and brings them back.
  void finish();

 private:
  enum class Way : std::uint8_t { empty, imported, mirrored, packed };

  struct Guest {
    Tensor host;
    Tensor placed;
    std::shared_ptr<void> memory;
    Way way;
    bool is_written = false;
  };

  [[nodiscard]] Guest admit(const Tensor& host) const;

  Device device_;
  std::list<Guest> guests_;
};

}  // namespace cascadekv
