// Device memory for plans, which is filled, used and freed in stream order, so the host never waits for it.
#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/cuda/runtime.h"

namespace cascadekv::cuda {

class Block;

/// One for each device, never destroyed.
class PlanMemory {
 public:
  explicit PlanMemory(int device);

  /// Takes the upload of a plan that is made while the caller's stream is being captured.
  [[nodiscard]] cudaStream_t beside_capture() const { return beside_capture_; }

  std::shared_ptr<Block> allocate(size_t bytes, cudaStream_t stream);
  /// Queues a copy to the start of `block` of the bytes that `fill` writes.
  void upload(Block& block, size_t bytes, const std::function<void(std::byte*)>& fill, cudaStream_t stream);

 private:
  friend class Block;

  /// Pinned host memory, free again once `copied` has happened.
  struct Staging {
    std::byte* data = nullptr;
    size_t bytes = 0;
    Event copied;
  };

  Staging& idle_staging(size_t bytes);

  int device_;
  cudaMemPool_t pool_ = nullptr;
  cudaStream_t beside_capture_ = nullptr;
  cudaStream_t reclaiming_ = nullptr;  // Frees blocks, since the stream of a last use may be gone.
  std::mutex staging_mutex_;
  std::list<Staging> stagings_;  // The longest unused first.
  std::mutex returned_mutex_;
  std::vector<std::shared_ptr<Block>>
      returned_;  // By graphs, whose callbacks may not call CUDA to free them.
};

/// Uses of a block follow one another, whatever their streams, and it is freed after the last.
class Block : public std::enable_shared_from_this<Block> {
 public:
  Block(PlanMemory& memory, size_t bytes, cudaStream_t stream);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(data_); }
  /// Whether new contents of that size may replace the old. A graph's must stay as they were captured.
  [[nodiscard]] bool can_take(size_t bytes) const { return bytes <= bytes_ && !is_in_graph_; }

  /// Keeps the block until the graph, and every launch of it, is gone.
  void lend_to(cudaGraph_t graph);

  template <typename Enqueue>
  void use(cudaStream_t stream, Enqueue enqueue) {
    follow_last_use(stream);
    try {
      enqueue();
    } catch (...) {
      last_use_.record(stream);
      throw;
    }
    last_use_.record(stream);
  }

 private:
  friend class PlanMemory;

  void follow_last_use(cudaStream_t stream);

  PlanMemory& memory_;
  void* data_ = nullptr;
  size_t bytes_;
  Event last_use_;
  unsigned long long last_stream_id_ = 0;  // A handle can be reused; an id cannot.
  bool is_in_graph_ = false;
};

}  // namespace cascadekv::cuda
