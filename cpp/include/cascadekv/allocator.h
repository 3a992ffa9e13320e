// How a framework lends the library its own device memory.
#pragma once

#include <cstddef>
#include <memory>

#include "cascadekv/device.h"

namespace cascadekv {

/// A stream-ordered source of CUDA memory, such as a framework's caching allocator.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// Memory for work on `stream`, aligned to 256 bytes. The library drops it as soon as the last use is
  /// queued on that stream. If the stream is being captured, the memory must stay valid for the graph's
  /// replays. Throws DeviceMemoryError.
  virtual std::shared_ptr<void> allocate(std::size_t bytes, Device device, Stream stream) = 0;
};

}  // namespace cascadekv
