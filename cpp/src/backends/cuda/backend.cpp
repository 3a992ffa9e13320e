#include <map>
#include <mutex>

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
    // Not in the constructor, so that listing a device creates no context on it.
    std::call_once(has_memory_, [&] { memory_ = std::make_unique<PlanMemory>(card_.index); });
    return make_executor(card_, *memory_, heads);
  }

  void merge(const MergeArguments& arguments, Stream stream) override {
    const DeviceScope scope(card_.index);
    cuda::merge(arguments, {card_, native(stream)});
  }

  void merge_pair(const MergePairArguments& arguments, Stream stream) override {
    const DeviceScope scope(card_.index);
    cuda::merge_pair(arguments, {card_, native(stream)});
  }

  void append(const AppendArguments& arguments, Stream stream) override {
    const DeviceScope scope(card_.index);
    cuda::append(arguments, {card_, native(stream)});
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    const DeviceScope scope(card_.index);
    const OutsideCapture outside;
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), text("allocate ", bytes, " bytes").c_str());
    return {memory, [index = card_.index](void* freed) {
              const DeviceScope freeing(index);
              const OutsideCapture also_outside;
              cudaFree(freed);  // Waits for the device.
            }};
  }

  void copy(void* destination, const void* source, std::size_t bytes) override {
    const DeviceScope scope(card_.index);
    check(cudaDeviceSynchronize(), "finish queued work");
    check(cudaMemcpy(destination, source, bytes, cudaMemcpyDefault), "copy an array");
    synchronize({});  // A copy from pageable memory may return before it has landed.
  }

  void synchronize(Stream stream) override {
    const DeviceScope scope(card_.index);
    check(cudaStreamSynchronize(native(stream)), "finish queued work");
  }

  void order_streams(Stream earlier, Stream later) override {
    const DeviceScope scope(card_.index);
    Event reached;
    reached.record(native(earlier));
    reached.delay(native(later));
  }

 private:
  Card card_;
  std::once_flag has_memory_;
  std::unique_ptr<PlanMemory> memory_;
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
