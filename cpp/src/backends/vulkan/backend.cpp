#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>

#include "backends/vulkan/executor.h"
#include "backends/vulkan/families.h"
#include "backends/vulkan/operations.h"
#include "backends/vulkan/vulkan_devices.h"
#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::vulkan {
namespace {

/// Waits for queued work at exit, because a driver's threads must be idle when its libraries are unloaded.
class FinishAtExit {
 public:
  FinishAtExit() = default;
  FinishAtExit(const FinishAtExit&) = delete;
  FinishAtExit& operator=(const FinishAtExit&) = delete;
  ~FinishAtExit() {
    if (is_forked()) return;
    for (Gpu* gpu : gpus_) gpu->queue.try_to_finish();
  }

  void add(Gpu& gpu) {
    const std::scoped_lock lock(mutex_);
    gpus_.push_back(&gpu);
  }

 private:
  std::mutex mutex_;
  std::vector<Gpu*> gpus_;
};

class VulkanBackend final : public Backend {
 public:
  explicit VulkanBackend(int index) : index_(index), physical_(physical_devices()[index]) {
    if (!physical_.missing_feature.empty())
      throw DeviceError(text("the ", physical_.name, " lacks ", physical_.missing_feature));
  }

  [[nodiscard]] DeviceInfo info() const override {
    return {{DeviceKind::vulkan, index_}, physical_.description(), families_of(physical_)};
  }

  std::unique_ptr<Executor> create_executor(const Heads& heads) override {
    return make_executor(gpu(), heads);
  }
  void merge(const MergeArguments& arguments, Stream /*stream*/) override { vulkan::merge(gpu(), arguments); }
  void merge_pair(const MergePairArguments& arguments, Stream /*stream*/) override {
    vulkan::merge_pair(gpu(), arguments);
  }
  void append(const AppendArguments& arguments, Stream /*stream*/) override {
    vulkan::append(gpu(), arguments);
  }
  void copy_pages(const PageCopyArguments& arguments, Stream /*stream*/) override {
    vulkan::copy_pages(gpu(), arguments);
  }
  std::optional<int64_t> take_bad_slot() override {
    Gpu* opened = gpu_;
    return opened == nullptr || is_forked() ? std::nullopt : opened->take_bad_slot();
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override { return gpu().memory.allocate(bytes); }
  void copy(void* destination, const void* source, std::size_t bytes) override {
    gpu().upload(destination, source, bytes);
  }
  void copy_to_host(void* destination, const void* source, std::size_t bytes) override {
    gpu().download(destination, source, bytes);
  }
  std::shared_ptr<void> import_host(void* host, std::size_t bytes) override {
    return gpu().import_host(host, bytes);
  }
  void* host_address(const void* memory) override { return gpu().memory.expose_to_host(memory); }

  void synchronize(Stream /*stream*/) override { gpu().queue.finish(); }
  void order_streams(Stream /*earlier*/, Stream /*later*/) override {}

 private:
  /// Not in the constructor, so that listing a device does not open it.
  Gpu& gpu() {
    check_not_forked();
    const std::scoped_lock lock(mutex_);
    if (gpu_ == nullptr) {
      gpu_ = new Gpu(physical_);
      static FinishAtExit at_exit;
      at_exit.add(*gpu_);
    }
    return *gpu_;
  }

  int index_;
  const PhysicalDevice& physical_;
  std::mutex mutex_;
  std::atomic<Gpu*> gpu_ = nullptr;  // Never destroyed, like this object.
};

}  // namespace

int device_count() {
  if (physical_devices().empty()) throw DeviceError("the Vulkan loader found no device");
  return static_cast<int>(physical_devices().size());
}

Backend& open(int index) {
  static std::mutex mutex;
  // Never destroyed: at exit, an array or a plan may outlive it.
  static auto& backends = *new std::map<int, VulkanBackend>;
  const std::scoped_lock lock(mutex);
  return backends.try_emplace(index, index).first->second;
}

}  // namespace cascadekv::vulkan
