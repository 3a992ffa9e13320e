// The one queue of a device. Commands gather in a batch, which is submitted when the device is about to run
// dry, when it holds enough work, or when somebody waits.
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

namespace cascadekv::vulkan {

/// The estimated nanoseconds in one submission. Watchdogs allow a second or two, so an estimate may be far
/// out.
inline constexpr double kLongestSubmission = 20e6;

struct Dispatch {
  VkPipeline pipeline;
  std::span<const std::byte> arguments;
  Part part;
  uint32_t groups;
  double time;            ///< Estimated nanoseconds.
  bool overlaps = false;  ///< It need not wait for the dispatch before it.
};

/// Commands run one after another. Any thread may call any method.
class Queue {
 public:
  static constexpr size_t kArgumentBytes = 512;

  Queue(const Card& card, const Driver& driver, const Pipelines& pipelines);

  void dispatch(std::span<const Dispatch> dispatches);
  void copy(Spot destination, Spot source, size_t bytes);
  /// Holds on to something until all work that is now queued is done.
  void keep_until_done(std::shared_ptr<void> resource) noexcept;

  /// Starts all queued work, and returns a ticket for it.
  uint64_t flush();
  /// Once it returns, the host sees what that work wrote.
  void wait(uint64_t ticket);
  void finish() { wait(flush()); }
  /// For destructors. A failure stays for the next call to report.
  void try_to_finish() noexcept;

 private:
  static constexpr size_t kBatches = 16;
  static constexpr size_t kCommandsPerBatch = 128;

  using Resources = std::vector<std::shared_ptr<void>>;

  /// Submission n uses batch n % kBatches, and sets the timeline to n when it is done.
  struct Batch {
    VkCommandBuffer commands = nullptr;
    Resources resources;
  };

  /// Locks the queue. Resources that came free meanwhile are dropped after the lock, which they may need.
  class Turn;

  void create_batches();
  void bind_arguments(VkDescriptorSetLayout layout);
  VkCommandBuffer next_command(double time, bool overlaps);
  [[nodiscard]] bool is_worth_submitting() const;
  void submit();
  [[nodiscard]] VkResult block_until(uint64_t ticket) const;
  uint64_t poll();
  void check_alive(VkResult result, std::string_view action);

  const Card& card_;
  const Driver& driver_;
  VkPipelineLayout layout_;
  Block arguments_;  // One slot for each command of each batch.
  VkQueue queue_ = nullptr;
  VkSemaphore timeline_ = VK_NULL_HANDLE;
  VkDescriptorSet descriptors_ = VK_NULL_HANDLE;

  std::mutex mutex_;
  std::array<Batch, kBatches> batches_;
  uint64_t submitted_ = 0;
  uint64_t done_ = 0;
  size_t open_commands_ = 0;
  double open_time_ = 0;
  std::chrono::steady_clock::time_point gathers_until_;
  Resources freed_;
  std::string failure_;  // Once a submission fails, its work is missing, so nothing later can be trusted.
};

}  // namespace cascadekv::vulkan
