#include <atomic>
#include <map>
#include <mutex>

#include "backends/cuda/backward.h"
#include "backends/cuda/cache_writes.h"
#include "backends/cuda/cuda_devices.h"
#include "backends/cuda/executor.h"
#include "backends/cuda/families.h"
#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::cuda {
namespace {

constexpr int kOldestMajor = 8;

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : card_(Card::query(index)) {
    if (card_.major < kOldestMajor) {
      throw DeviceError(text("the ", card_.name, " has compute capability ", card_.major, '.', card_.minor,
                             ", but cascadekv needs ", kOldestMajor, ".0 or newer"));
    }
  }

  [[nodiscard]] DeviceInfo info() const override {
    DeviceInfo info{{DeviceKind::cuda, card_.index},
                    text(card_.name, ", sm_", card_.major, card_.minor, ", ", card_.multiprocessors,
                         " multiprocessors, ", card_.memory >> 30U, " GiB"),
                    {}};
    for (const Family family : families_of(card_)) info.capabilities.emplace_back(name_of(family));
    return info;
  }

  std::unique_ptr<Executor> create_executor(const Heads& heads) override {
    open_once();
    return make_executor(card_, *memory_, heads);
  }

  std::unique_ptr<BackwardExecutor> create_backward(std::span<const TreeToken> tokens) override {
    open_once();
    return make_backward(card_, *memory_, tokens);
  }

  void merge(const MergeArguments& arguments, Stream stream) override {
    const ContextScope scope(card_.index);
    cuda::merge(arguments, {card_, native(stream)});
  }

  void merge_pair(const MergePairArguments& arguments, Stream stream) override {
    const ContextScope scope(card_.index);
    cuda::merge_pair(arguments, {card_, native(stream)});
  }

  void append(const AppendArguments& arguments, Stream stream) override {
    open_once();
    const ContextScope scope(card_.index);
    cuda::append(arguments, bad_slot_, {card_, native(stream)});
  }

  void copy_pages(const PageCopyArguments& arguments, Stream stream) override {
    const ContextScope scope(card_.index);
    cuda::copy_pages(arguments, {card_, native(stream)});
  }

  std::optional<int64_t> take_bad_slot() override {
    if (bad_slot_ == nullptr) return std::nullopt;
    const std::atomic_ref<int64_t> slot(*bad_slot_);
    return slot == kNoBadSlot ? std::nullopt : std::optional(slot.exchange(kNoBadSlot));
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    const ContextScope scope(card_.index, ContextScope::Kind::primary);
    const OutsideCapture outside;
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), text("allocate ", bytes, " bytes").c_str());
    return {memory, [index = card_.index](void* freed) {
              try {
                const ContextScope freeing(index, ContextScope::Kind::primary);
                const OutsideCapture also_outside;
                cudaFree(freed);              // Waits for the device.
              } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): the driver has shut down.
              }
            }};
  }

  void copy(void* destination, const void* source, std::size_t bytes) override {
    const ContextScope scope(card_.index);
    check(cudaDeviceSynchronize(), "finish queued work");
    check(cudaMemcpy(destination, source, bytes, cudaMemcpyDefault), "copy an array");
    synchronize({});  // A copy from pageable memory may return before it has landed.
  }

  void synchronize(Stream stream) override {
    const ContextScope scope(card_.index);
    check(cudaStreamSynchronize(native(stream)), "finish queued work");
  }

  void order_streams(Stream earlier, Stream later) override {
    const ContextScope scope(card_.index);
    const bool waits_in_graph = is_capturing(later);
    if (is_capturing(earlier) != waits_in_graph) {
      if (waits_in_graph) return;
      throw ValueError(
          "a CUDA graph is being captured on an array's stream, but the call would run outside it");
    }
    Event reached(card_.index);
    reached.record(native(earlier));
    reached.precede(native(later));
  }

  bool is_capturing(Stream stream) override {
    const ContextScope scope(card_.index);
    return static_cast<bool>(Capture::of(native(stream)));
  }

 private:
  static constexpr int64_t kNoBadSlot = -1;

  /// Not in the constructor, so that listing a device creates no context on it.
  void open_once() {
    std::call_once(is_open_, [&] {
      const ContextScope scope(card_.index, ContextScope::Kind::primary);
      const OutsideCapture outside;
      memory_ = std::make_unique<PlanMemory>(card_.index);
      void* mapped = nullptr;
      check(cudaHostAlloc(&mapped, sizeof(int64_t), cudaHostAllocMapped), "allocate pinned memory");
      bad_slot_ = new (mapped) int64_t(kNoBadSlot);
    });
  }

  Card card_;
  std::once_flag is_open_;
  std::unique_ptr<PlanMemory> memory_;
  std::atomic<int64_t*> bad_slot_ = nullptr;
};

}  // namespace

int device_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    throw DeviceError(text("no NVIDIA driver for CUDA ", CUDART_VERSION / 1000, " or newer is installed"));
  }
  check(status, "find a device");
  return count;
}

int current_device() {
  int index = 0;
  check(cudaGetDevice(&index), "find the current device");
  return index;
}

Backend& open(int index) {
  static std::mutex mutex;
  // Never destroyed: at exit the runtime may be gone before a plan is.
  static auto& backends = *new std::map<int, CudaBackend>;
  const std::scoped_lock lock(mutex);
  return backends.try_emplace(index, index).first->second;
}

}  // namespace cascadekv::cuda
