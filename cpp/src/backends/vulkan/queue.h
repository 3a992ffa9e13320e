// The one queue of a device. Commands are recorded into a batch, which is submitted when the device is about
// to become idle, when the batch holds enough work, or when the host waits.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backends/vulkan/block.h"
#include "backends/vulkan/pipelines.h"
#include "backends/vulkan/timeline.h"

namespace cascadekv::vulkan {

/// The most estimated nanoseconds in one submission. A driver's watchdog allows a second or two, which leaves
/// room for a poor estimate.
inline constexpr double kMaxSubmissionTime = 20e6;

struct Dispatch {
  VkPipeline pipeline;
  std::span<const std::byte> uniforms;
  PushConstants push_constants;
  uint32_t groups;
  double time;            ///< Estimated nanoseconds.
  bool overlaps = false;  ///< It need not wait for the dispatch before it.
};

/// Commands run one after another. Any thread may call any method.
class Queue {
 public:
  static constexpr size_t kUniformBytes = 512;

  Queue(const PhysicalDevice& physical, const Driver& driver, const Pipelines& pipelines);

  void dispatch(std::span<const Dispatch> dispatches);
  void copy(BufferOffset destination, BufferOffset source, size_t bytes);
  /// Keeps a resource alive until all work that is already queued is done.
  void keep_until_done(std::shared_ptr<void> resource) noexcept;
  /// Drops the resources of work that is done, without waiting.
  void drop_finished_resources() noexcept;

  /// Submits all recorded work, and returns the timeline value that marks its end.
  uint64_t flush();
  /// Once it returns, the host sees what that work wrote.
  void wait(uint64_t timeline_value);
  void finish() { wait(flush()); }
  /// For destructors. A failure stays for the next call to report.
  void try_to_finish() noexcept;

 private:
  static constexpr size_t kBatches = Timeline::kMaxInFlight;
  static constexpr size_t kCommandsPerBatch = 128;

  using Resources = std::vector<std::shared_ptr<void>>;

  /// Submission n uses batch n % kBatches, and sets the timeline to n when it is done.
  struct Batch {
    VkCommandBuffer commands = nullptr;
    Resources resources;
  };

  /// Locks the queue. Resources that are freed meanwhile are dropped after unlocking, since that may lock it
  /// again.
  class Lock;

  void create_batches();
  void bind_uniforms(const Pipelines& pipelines);
  VkCommandBuffer next_command(double time, bool overlaps);
  [[nodiscard]] bool is_worth_submitting() const;
  void submit();
  [[nodiscard]] VkResult block_until(uint64_t timeline_value) const;
  uint64_t poll();
  void check_alive(VkResult result, std::string_view action);

  const PhysicalDevice& physical_;
  const Driver& driver_;
  VkPipelineLayout layout_;
  Block uniforms_;  // One slot for each command of each batch.
  std::unique_ptr<Timeline> timeline_;
  VkQueue queue_ = nullptr;
  VkDescriptorSet descriptors_ = VK_NULL_HANDLE;

  std::mutex mutex_;
  std::array<Batch, kBatches> batches_;
  uint64_t submitted_ = 0;
  uint64_t done_ = 0;
  size_t open_commands_ = 0;
  double open_time_ = 0;
  std::chrono::steady_clock::time_point batching_until_;
  Resources freed_;
  std::string failure_;  // Once a submission fails, its work is missing, so nothing later can be trusted.
};

}  // namespace cascadekv::vulkan
