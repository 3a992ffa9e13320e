#include "backends/cpu/executor.h"

#include "backends/cpu/cpu.h"
#include "backends/cpu/merge.h"
#include "backends/cpu/thread_pool.h"

namespace cascadekv::cpu {
namespace {

MachineModel machine_model(const Kernels& kernels, const Heads& heads) {
  // A core retires about four vector multiply-adds a nanosecond; a key takes two for each row and vector.
  const double vectors = ceil_div(heads.dim, kernels.lanes);
  const double per_row = 0.5 * vectors + 0.6;
  MachineModel model;
  for (int32_t rows = 1; rows <= kMaxStreamingRows; ++rows) {
    model.tiles.push_back({rows, 1.3 * per_row * rows + vectors, 50 + 3 * vectors * rows, true});
  }
  const int32_t panel = 2 * kernels.lanes;
  for (int32_t rows = round_up(kMaxStreamingRows + 1, panel); rows <= kMaxTileRows; rows += panel) {
    model.tiles.push_back({rows, per_row * rows + 3 * vectors, 200 + 1.5 * heads.dim * rows});
  }
  model.workers = thread_count();
  model.key_step = 32;
  model.bytes_per_ns = 10.0 * model.workers;
  model.partial_bytes_per_ns = 6.0 * model.workers;
  model.merge_start = 3000;
  return model;
}

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(const Kernels& kernels, const Heads& heads) : kernels_(kernels), heads_(heads) {}

  [[nodiscard]] MachineModel model() const override { return machine_model(kernels_, heads_); }

  void load(Schedule schedule, Stream /*stream*/) override {
    if (const int64_t floats = Partials::floats_for(schedule.slots, heads_); floats > workspace_floats_) {
      workspace_ = std::make_unique_for_overwrite<float[]>(floats);
      workspace_floats_ = floats;
    }
    schedule_ = std::move(schedule);
  }

  void attend(const AttendArguments& arguments, Stream /*stream*/) override {
    const Run run{arguments, schedule_.view(), Partials::over(workspace_.get(), schedule_.slots, heads_)};
    const HeadSlicing& slicing = schedule_.slicing;
    const auto streams = [&](const WorkItem& item) {
      return item.queries * slicing.width <= kMaxStreamingRows;
    };
    if (schedule_.items.size() == 1 && streams(schedule_.items[0])) {
      kernels_.attend_streaming(run, schedule_.items[0]);
    } else {
      parallel_for(run.schedule.tasks, [&](int64_t index) {
        const Task task = run.schedule.task(static_cast<int32_t>(index));
        if (!streams(task.item)) {
          kernels_.attend_wide(run, task);
        } else if (task.slice.first_head == 0) {
          kernels_.attend_streaming(run, task.item);
        }
      });
    }
    if (const auto count = static_cast<int32_t>(schedule_.merges.size()); count > 0) {
      merge(kernels_, run.partials.merge(schedule_.merges.data(), count, arguments.result));
    }
  }

 private:
  const Kernels& kernels_;
  Heads heads_;
  Schedule schedule_;
  std::unique_ptr<float[]> workspace_;
  int64_t workspace_floats_ = 0;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Kernels& kernels, const Heads& heads) {
  return std::make_unique<CpuExecutor>(kernels, heads);
}

}  // namespace cascadekv::cpu
