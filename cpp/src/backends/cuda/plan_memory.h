// Device memory that outlives a call: schedules, and what a captured graph needs. It is filled, used and
// freed in stream order, so the host never waits for it.
#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "backends/cuda/context.h"
#include "backends/cuda/memory_pool.h"
#include "backends/cuda/uploader.h"

namespace cascadekv::cuda {

/// Uses of a block follow one another, whatever their streams, and it is freed after the last.
class Block {
 public:
  Block(int device, size_t bytes) : device_(device), bytes_(bytes), last_use_(device) {}

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] size_t bytes() const { return bytes_; }
  /// Whether a graph that uses the block lives. It waits a moment for one that is being destroyed.
  [[nodiscard]] bool is_in_graph() const;

  template <typename Enqueue>
  void use(const ContextScope& scope, cudaStream_t stream, Enqueue enqueue) {
    begin_use(scope, stream);
    try {
      enqueue();
    } catch (...) {
      end_use(stream);
      throw;
    }
    end_use(stream);
  }

 private:
  friend class PlanMemory;
  /// The primary context's default stream. It is never destroyed, so its event can be recorded when needed.
  static constexpr unsigned long long kDefaultStream = ~0ULL;

  void begin_use(const ContextScope& scope, cudaStream_t stream);
  void end_use(cudaStream_t stream);
  const Event& last_use();

  int device_;
  std::byte* data_ = nullptr;
  size_t bytes_;
  Event last_use_;
  unsigned long long last_stream_ = 0;  // An id, since a handle can be reused.
  bool is_unrecorded_ = false;          // The last use was on the default stream, after `last_use_`.
  std::atomic<int> graphs_ = 0;
  Block* next_retired_ = nullptr;
};

/// One for each device, never destroyed.
class PlanMemory {
 public:
  explicit PlanMemory(int device);

  [[nodiscard]] MemoryPool& pool() { return pool_; }
  [[nodiscard]] Uploader& uploader() { return uploader_; }
  /// Takes the work that must stay out of a graph while the caller's stream is being captured.
  [[nodiscard]] cudaStream_t beside_capture() const { return beside_capture_; }

  std::shared_ptr<Block> allocate(const ContextScope& scope, size_t bytes, cudaStream_t stream);
  /// Keeps the block until the graph, and every launch of it, is gone.
  static void lend_to_graph(const std::shared_ptr<Block>& block, cudaGraph_t graph);
  /// Memory of the graph's own, for the runs captured on `stream`, which follow one another. Its first
  /// `zeroed` bytes start as zeros.
  std::byte* graph_scratch(const ContextScope& scope, Capture capture, cudaStream_t stream, size_t bytes,
                           size_t zeroed);

 private:
  void retire(Block* block) noexcept;
  void reclaim() noexcept;

  int device_;
  MemoryPool pool_;
  Uploader uploader_;
  cudaStream_t beside_capture_ = nullptr;
  cudaStream_t reclaiming_ = nullptr;  // Frees blocks, since the stream of a last use may be gone.
  std::mutex mutex_;
  Block* retired_ = nullptr;  // A list of the blocks that nobody holds, until it is safe to call CUDA.
  std::map<std::pair<unsigned long long, cudaStream_t>, std::weak_ptr<Block>> scratches_;  // By capture id.
};

}  // namespace cascadekv::cuda
