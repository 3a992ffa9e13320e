#include "backends/cpu/executor.h"

#include <cmath>

#include "backends/cpu/cpu.h"
#include "backends/cpu/merge.h"
#include "backends/cpu/thread_pool.h"

namespace cascadekv::cpu {
namespace {

/// Nanoseconds of work that one thread finishes about as soon as several, which must first be woken.
constexpr double kWorthSharing = 30'000;

/// Streaming is fitted to one Zen 3 core with the keys in cache, for head sizes of 64 to 256.
MachineModel machine_model(const Kernels& kernels, const Heads& heads) {
  const double vectors = ceil_div(heads.qk_dim, kernels.lanes);
  const double per_row = 0.355 * vectors + 0.4;  // Two multiply-adds for each vector, and the softmax.
  MachineModel model;
  for (int32_t rows = 1; rows <= kMaxStreamingRows; ++rows) {
    model.tiles.push_back(
        {rows, 1.3 * per_row * rows + 0.5 * vectors, 300 + 2.0 * heads.qk_dim * rows, true});
  }
  const WideCost wide = kernels.wide_cost(heads);
  for (int32_t rows = round_up(kMaxStreamingRows + 1, wide.row_step); rows <= kMaxTileRows;
       rows += wide.row_step) {
    model.tiles.push_back({rows, wide.per_score * rows + wide.per_key, 1500 + wide.per_row * rows});
  }
  model.workers = thread_count();
  model.key_step = 32;
  // Cores share the same channels: two of a Zen 3 stream 25 to 32, and sixteen of a Xeon 60 to 150.
  model.bytes_per_ns = 22 * std::sqrt(model.workers);
  model.partial_bytes_per_ns = 6.0 * model.workers;
  // Some cores are smaller than others, or shared with another thread or guest.
  model.unevenness = model.workers > 1 ? 0.25 : 0;
  model.pieces_per_worker = 16;
  model.merge_start = kWorthSharing / 2;  // Splitting a lone item also means waking the other threads.
  return model;
}

/// What a schedule would take one thread, memory being no limit.
double serial_time(const Schedule& schedule, const MachineModel& model) {
  double time = 0;
  for (const WorkItem& item : schedule.items) {
    const TileClass& tile = model.tile_for(item.queries * schedule.slicing.width);
    time += tile.per_task + tile.per_key * (item.key_end - item.key_begin);
  }
  return time * schedule.slicing.count;
}

void run_in_stages(AttendKernel kernel, const Run& run, Task task) {
  const int32_t key_end = task.item.key_end;
  if (key_end - task.item.key_begin <= kStageKeys) {
    kernel(run, task);
    return;
  }
  StagedSums sums(run.partials.dim);
  for (; task.item.key_begin < key_end; task.item.key_begin = task.item.key_end) {
    task.item.key_end = std::min(key_end, task.item.key_begin + kStageKeys);
    kernel({run.arguments, run.schedule, run.partials, &sums, task.item.key_end == key_end}, task);
  }
}

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(const Kernels& kernels, const Heads& heads) : kernels_(kernels), heads_(heads) {}

  [[nodiscard]] MachineModel model() const override { return machine_model(kernels_, heads_); }
  [[nodiscard]] std::string_view kernel() const override { return kernels_.name; }

  void load(Schedule schedule, Stream /*stream*/) override {
    if (const int64_t floats = Partials::floats_for(schedule.slots, heads_); floats > workspace_floats_) {
      workspace_ = std::make_unique_for_overwrite<float[]>(floats);
      workspace_floats_ = floats;
    }
    is_small_ = serial_time(schedule, model()) < kWorthSharing;
    schedule_ = std::move(schedule);
  }

  void attend(const AttendArguments& arguments, Stream /*stream*/) override {
    const Run run{arguments, schedule_.view(), Partials::over(workspace_.get(), schedule_.slots, heads_)};
    const auto streams = [&](const WorkItem& item) {
      return item.queries * schedule_.slicing.width <= kMaxStreamingRows;
    };
    const auto run_task = [&](int64_t index) {
      const Task task = run.schedule.task(static_cast<int32_t>(index));
      if (!streams(task.item)) {
        run_in_stages(kernels_.attend_wide, run, task);
      } else if (task.slice.first_head == 0) {
        run_in_stages(kernels_.attend_streaming, run, task);
      }
    };
    if (is_small_ || (schedule_.items.size() == 1 && streams(schedule_.items[0]))) {
      for (int32_t index = 0; index < run.schedule.tasks; ++index) run_task(index);
    } else {
      parallel_for(run.schedule.tasks, run_task);
    }
    if (const auto count = static_cast<int32_t>(schedule_.merges.size()); count > 0) {
      merge(kernels_, run.partials.merge(schedule_.merges.data(), count, arguments.result));
    }
  }

 private:
  const Kernels& kernels_;
  Heads heads_;
  Schedule schedule_;
  bool is_small_ = false;
  std::unique_ptr<float[]> workspace_;
  int64_t workspace_floats_ = 0;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Kernels& kernels, const Heads& heads) {
  return std::make_unique<CpuExecutor>(kernels, heads);
}

}  // namespace cascadekv::cpu
