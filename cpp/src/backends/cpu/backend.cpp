#include <cstring>

#include "backends/cpu/append.h"
#include "backends/cpu/backward.h"
#include "backends/cpu/copy_pages.h"
#include "backends/cpu/cpu.h"
#include "backends/cpu/executor.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/merge.h"
#include "contract/text.h"

namespace cascadekv::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] DeviceInfo info() const override {
    DeviceInfo info{{}, text(chosen_kernels().name, " kernels on ", thread_count(), " threads"), {}};
    for (const Kernels* kernels : usable_kernels()) info.capabilities.emplace_back(kernels->name);
    return info;
  }

  std::unique_ptr<Executor> create_executor(const Heads& heads) override {
    return make_executor(chosen_kernels(), heads);
  }
  std::unique_ptr<BackwardExecutor> create_backward(std::span<const TreeToken> tokens) override {
    return make_backward(chosen_kernels(), tokens);
  }
  void merge(const MergeArguments& arguments, Stream /*stream*/) override {
    cpu::merge(chosen_kernels(), arguments);
  }
  void merge_pair(const MergePairArguments& arguments, Stream /*stream*/) override {
    cpu::merge_pair(chosen_kernels(), arguments);
  }
  void append(const AppendArguments& arguments, Stream /*stream*/) override {
    cpu::append(chosen_kernels(), arguments);
  }
  void copy_pages(const PageCopyArguments& arguments, Stream /*stream*/) override {
    cpu::copy_pages(arguments);
  }
  /// Slots are host memory here, so the api layer has checked them.
  std::optional<int64_t> take_bad_slot() override { return std::nullopt; }

  std::shared_ptr<void> allocate(std::size_t bytes) override { return cpu::allocate(bytes); }
  void copy(void* destination, const void* source, std::size_t bytes) override {
    std::memcpy(destination, source, bytes);
  }
  void synchronize(Stream /*stream*/) override {}
  void order_streams(Stream /*earlier*/, Stream /*later*/) override {}
};

}  // namespace

Backend& open() {
  static CpuBackend backend;
  return backend;
}

}  // namespace cascadekv::cpu
