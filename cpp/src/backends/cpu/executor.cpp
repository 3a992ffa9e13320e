#include "backends/cpu/executor.h"

#include "backends/cpu/costs.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/merge.h"
#include "backends/cpu/thread_pool.h"
#include "backends/shared_workspace.h"

namespace cascadekv::cpu {
namespace {

/// A run has ended when it returns, so the plans that one thread runs can share their partial states' memory.
thread_local SharedWorkspace workspace;

void run_in_passes(AttendKernel kernel, const Run& run, Task task) {
  const int32_t key_end = task.item.key_end;
  if (key_end - task.item.key_begin <= kKeysPerPass) {
    kernel(run, task);
    return;
  }
  PassSums sums(run.arguments.cache.v_dim);
  for (; task.item.key_begin < key_end; task.item.key_begin = task.item.key_end) {
    task.item.key_end = std::min(key_end, task.item.key_begin + kKeysPerPass);
    kernel({run.arguments, run.schedule, run.partials, &sums, task.item.key_end == key_end}, task);
  }
}

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(const Kernels& kernels, const Heads& heads) : kernels_(kernels), heads_(heads) {}

  [[nodiscard]] MachineModel model() const override { return machine_model(kernels_, heads_); }
  [[nodiscard]] KernelChoice kernel() const override { return {kernels_.name}; }

  void load(Schedule schedule, Stream /*stream*/) override {
    const bool is_small = serial_time(schedule, model()) < kMinParallelTime;
    retained_workspace_ = lease_workspace(schedule).retained;
    schedule_ = std::move(schedule);
    is_serial_ = is_small || (schedule_.items.size() == 1 && is_streaming(schedule_.items[0]));
  }

  void attend(const AttendArguments& arguments, Stream /*stream*/, Allocator* /*allocator*/) override {
    const SharedWorkspace::Lease lease = lease_workspace(schedule_);
    retained_workspace_ = lease.retained;
    const Run run{arguments, schedule_.view(),
                  Partials::over(static_cast<float*>(lease.memory.get()), schedule_.slots, heads_)};
    const auto run_task = [&](int64_t index) {
      const Task task = run.schedule.task(static_cast<int32_t>(index));
      if (!is_streaming(task.item)) {
        run_in_passes(kernels_.attend_wide, run, task);
      } else if (task.slice.first_head == 0) {
        run_in_passes(kernels_.attend_streaming, run, task);
      }
    };
    if (is_serial_) {
      for (int32_t index = 0; index < run.schedule.tasks; ++index) run_task(index);
    } else {
      parallel_for(run.schedule.tasks, run_task);
    }
    if (const auto count = static_cast<int32_t>(schedule_.merges.size()); count > 0) {
      MergeArguments partials = run.partials.merge(schedule_.merges.data(), count, arguments.result);
      partials.lse_to_log2 = kLog2E;  // finish_row writes natural logarithms.
      merge(kernels_, partials, is_serial_ ? Threads::asleep : Threads::awake);
    }
  }

 private:
  [[nodiscard]] bool is_streaming(const WorkItem& item) const {
    if (item.queries * schedule_.slicing.width <= kMaxStreamingRows) return true;
    // A batch-invariant plan stacks only requests that would stream alone, and they must keep their bits.
    const auto queries = std::span(schedule_.queries).subspan(item.first_query, item.queries);
    return heads_.is_invariant && queries.front().request != queries.back().request;
  }

  [[nodiscard]] SharedWorkspace::Lease lease_workspace(const Schedule& schedule) const {
    return workspace.lease(Partials::floats_for(schedule.slots, heads_) * sizeof(float), allocate);
  }

  const Kernels& kernels_;
  Heads heads_;
  Schedule schedule_;
  bool is_serial_ = false;  // The calling thread runs every task.
  std::shared_ptr<void> retained_workspace_;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Kernels& kernels, const Heads& heads) {
  return std::make_unique<CpuExecutor>(kernels, heads);
}

}  // namespace cascadekv::cpu
