#include "backends/vulkan/queue.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::vulkan {
namespace {

/// With this many submissions unfinished, the device has enough to do, so new commands wait in the batch.
constexpr uint64_t kEnoughInFlight = 2;

/// A submission can take the host as long as a small call takes the device. So for this long after one, calls
/// are batched until they add up to this much work.
constexpr std::chrono::nanoseconds kBatchingTime{30'000};

/// Waking a thread takes longer than a small kernel, so a wait polls for this long before it sleeps.
constexpr std::chrono::milliseconds kSpinTime{2};

constexpr VkPipelineStageFlags kStages =
    VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkAccessFlags kWrites = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
constexpr VkAccessFlags kReads = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT;

void add_barrier(const Driver& driver, VkCommandBuffer commands, VkPipelineStageFlags stages,
                 VkAccessFlags access) {
  const VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, kWrites, access};
  driver.vkCmdPipelineBarrier(commands, kStages, stages, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

}  // namespace

class Queue::Lock {
 public:
  explicit Lock(Queue& queue) : queue_(queue), lock_(queue.mutex_) {}
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() {
    const Resources freed = std::exchange(queue_.freed_, {});
    lock_.unlock();
  }

 private:
  Queue& queue_;
  std::unique_lock<std::mutex> lock_;
};

Queue::Queue(const PhysicalDevice& physical, const Driver& driver, const Pipelines& pipelines)
    : physical_(physical),
      driver_(driver),
      layout_(pipelines.layout()),
      uniforms_(physical, driver, MemoryUse::uniforms, kBatches * kCommandsPerBatch * kUniformBytes),
      timeline_(Timeline::create(physical, driver)) {
  driver.vkGetDeviceQueue(driver.device, physical.queue_family, 0, &queue_);
  create_batches();
  bind_uniforms(pipelines);
}

void Queue::create_batches() {
  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                     .queueFamilyIndex = physical_.queue_family};
  VkCommandBufferAllocateInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                   .commandBufferCount = 1};
  check(driver_.vkCreateCommandPool(driver_.device, &pool, nullptr, &info.commandPool),
        "create a command pool");
  for (Batch& batch : batches_) {
    check(driver_.vkAllocateCommandBuffers(driver_.device, &info, &batch.commands),
          "create a command buffer");
  }
}

void Queue::bind_uniforms(const Pipelines& pipelines) {
  VkDescriptorSetLayout layout = pipelines.set_layout();
  const VkDescriptorPoolSize size{pipelines.arguments_type(), 1};
  const VkDescriptorPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                        .maxSets = 1,
                                        .poolSizeCount = 1,
                                        .pPoolSizes = &size};
  VkDescriptorSetAllocateInfo info{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                   .descriptorSetCount = 1,
                                   .pSetLayouts = &layout};
  check(driver_.vkCreateDescriptorPool(driver_.device, &pool, nullptr, &info.descriptorPool),
        "create a descriptor");
  check(driver_.vkAllocateDescriptorSets(driver_.device, &info, &descriptors_), "create a descriptor");
  const VkDescriptorBufferInfo slot{uniforms_.buffer(), 0, kUniformBytes};
  const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                   .dstSet = descriptors_,
                                   .descriptorCount = 1,
                                   .descriptorType = size.type,
                                   .pBufferInfo = &slot};
  driver_.vkUpdateDescriptorSets(driver_.device, 1, &write, 0, nullptr);
}

void Queue::dispatch(std::span<const Dispatch> dispatches) {
  const Lock lock(*this);
  for (const Dispatch& dispatch : dispatches) {
    VkCommandBuffer commands = next_command(dispatch.time, dispatch.overlaps);
    const auto offset = static_cast<uint32_t>(
        ((submitted_ + 1) % kBatches * kCommandsPerBatch + open_commands_ - 1) * kUniformBytes);
    std::memcpy(uniforms_.mapped() + offset, dispatch.uniforms.data(), dispatch.uniforms.size());
    driver_.vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, dispatch.pipeline);
    driver_.vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, layout_, 0, 1, &descriptors_, 1,
                                    &offset);
    driver_.vkCmdPushConstants(commands, layout_, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(PushConstants),
                               &dispatch.push_constants);
    driver_.vkCmdDispatch(commands, dispatch.groups, 1, 1);
  }
  if (submitted_ - poll() < kEnoughInFlight && is_worth_submitting()) submit();
}

void Queue::copy(BufferOffset destination, BufferOffset source, size_t bytes) {
  const Lock lock(*this);
  const VkBufferCopy range{source.offset, destination.offset, bytes};
  driver_.vkCmdCopyBuffer(next_command(bytes / physical_.bytes_per_ns(), false), source.block->buffer(),
                          destination.block->buffer(), 1, &range);
}

void Queue::keep_until_done(std::shared_ptr<void> resource) noexcept {
  const Lock lock(*this);
  const uint64_t last = submitted_ + (open_commands_ > 0 ? 1 : 0);
  (last == done_ ? freed_ : batches_[last % kBatches].resources).push_back(std::move(resource));
}

void Queue::drop_finished_resources() noexcept {
  try {
    const Lock lock(*this);
    poll();
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): failure_ holds it.
  }
}

uint64_t Queue::flush() {
  const Lock lock(*this);
  check_alive(VK_SUCCESS, {});
  submit();
  return submitted_;
}

void Queue::wait(uint64_t timeline_value) {
  const VkResult result = block_until(timeline_value);
  const Lock lock(*this);
  check_alive(result, "finish queued work");
  poll();
  batching_until_ = {};
}

void Queue::try_to_finish() noexcept {
  try {
    finish();
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): failure_ holds it.
  }
}

VkCommandBuffer Queue::next_command(double time, bool overlaps) {
  check_alive(VK_SUCCESS, {});
  if (open_commands_ == kCommandsPerBatch || open_time_ + time > kMaxSubmissionTime) submit();
  VkCommandBuffer commands = batches_[(submitted_ + 1) % kBatches].commands;
  if (open_commands_ == 0) {
    if (submitted_ - done_ == kBatches) {
      check_alive(block_until(done_ + 1), "finish queued work");
      poll();
    }
    const VkCommandBufferBeginInfo begin{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                         .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
    check(driver_.vkBeginCommandBuffer(commands, &begin), "record work");
  }
  if (!overlaps) add_barrier(driver_, commands, kStages, kReads | kWrites);
  ++open_commands_;
  open_time_ += time;
  return commands;
}

bool Queue::is_worth_submitting() const {
  return open_time_ >= kBatchingTime.count() || std::chrono::steady_clock::now() >= batching_until_;
}

void Queue::submit() {
  if (open_commands_ == 0) return;
  const uint64_t timeline_value = submitted_ + 1;
  VkCommandBuffer commands = batches_[timeline_value % kBatches].commands;
  add_barrier(driver_, commands, VK_PIPELINE_STAGE_HOST_BIT,
              VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT);
  check_alive(driver_.vkEndCommandBuffer(commands), "record work");
  check_alive(timeline_->submit(queue_, commands, timeline_value), "submit work");
  submitted_ = timeline_value;
  open_commands_ = 0;
  open_time_ = 0;
  batching_until_ = std::chrono::steady_clock::now() + kBatchingTime;
}

VkResult Queue::block_until(uint64_t timeline_value) const {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!physical_.is_software() && std::chrono::steady_clock::now() < deadline) {
    uint64_t reached = 0;
    const VkResult result = timeline_->count_finished(reached);
    if (result != VK_SUCCESS || reached >= timeline_value) return result;
    std::this_thread::yield();
  }
  return timeline_->wait(timeline_value);
}

uint64_t Queue::poll() {
  uint64_t reached = 0;
  check_alive(timeline_->count_finished(reached), "check on queued work");
  if (reached > submitted_)
    check_alive(VK_ERROR_DEVICE_LOST, "finish queued work");  // Some drivers report a lost device this way.
  while (done_ < reached) {
    Resources& resources = batches_[++done_ % kBatches].resources;
    std::ranges::move(resources, std::back_inserter(freed_));
    resources.clear();
  }
  return done_;
}

void Queue::check_alive(VkResult result, std::string_view action) {
  if (!failure_.empty())
    throw DeviceError(text("the ", physical_.name, " is unusable since an earlier error: ", failure_));
  try {
    check(result, action);
  } catch (const Error& error) {
    failure_ = error.what();
    throw DeviceError(failure_);
  }
}

}  // namespace cascadekv::vulkan
