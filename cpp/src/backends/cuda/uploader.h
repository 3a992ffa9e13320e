// Copies from the host through pinned buffers, so that the host does not wait for the stream.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <span>

#include "backends/cuda/context.h"

namespace cascadekv::cuda {

/// Host bytes, and their offset in the target.
struct Section {
  size_t offset;
  std::span<const std::byte> bytes;
};

class Uploader {
 public:
  explicit Uploader(int device) : device_(device) {}

  /// The sections come by rising offset, and have been read when it returns. The gaps between them may be
  /// overwritten.
  void upload(std::byte* target, std::span<const Section> sections, cudaStream_t stream);
  /// Lends pinned memory to the work that `enqueue` puts on the stream.
  void lend(size_t bytes, cudaStream_t stream, const std::function<void(std::byte*)>& enqueue);

 private:
  /// Free again once `copied` has happened.
  struct Buffer {
    Buffer(std::shared_ptr<std::byte> data, size_t bytes, int device)
        : data(std::move(data)), bytes(bytes), copied(device) {}

    std::shared_ptr<std::byte> data;
    size_t bytes;
    Event copied;
  };

  void trim();
  Buffer& idle_buffer(size_t bytes);

  int device_;
  std::mutex mutex_;
  std::list<Buffer> buffers_;  // The longest unused first.
  size_t pinned_bytes_ = 0;
};

}  // namespace cascadekv::cuda
