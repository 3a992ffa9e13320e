#include "backends/cuda/executor.h"

#include <cstddef>
#include <cstring>
#include <optional>

#include "backends/cuda/families.h"
#include "cascadekv/errors.h"

namespace cascadekv::cuda {
namespace {

template <typename Entry>
size_t bytes_in(const std::vector<Entry>& entries) {
  return entries.size() * sizeof(Entry);
}

/// Where the parts of a plan lie in its block. The header comes first, and the workspace last.
struct Offsets {
  static constexpr size_t kAlignment = 256;

  Offsets(const ScheduleSize& size, const Heads& heads)
      : queries(after(items, size.items * sizeof(WorkItem))),
        merges(after(queries, size.queries * sizeof(TileQuery))),
        pages(after(merges, size.merges * sizeof(MergeRow))),
        workspace(after(pages, size.pages * sizeof(int32_t))),
        end(after(workspace, Partials::floats_for(size.slots, heads) * sizeof(float))) {}

  static size_t after(size_t offset, size_t bytes) { return round_up(offset + bytes, kAlignment); }

  size_t items = kAlignment;
  size_t queries;
  size_t merges;
  size_t pages;
  size_t workspace;
  size_t end;
};

void serialize(const Schedule& schedule, const Offsets& offsets, std::byte* target) {
  const auto put = [&](size_t offset, const auto& entries) {
    if (!entries.empty()) std::memcpy(target + offset, entries.data(), bytes_in(entries));
  };
  const PlanHeader header{.tasks = schedule.view().tasks, .merges = schedule.size().merges};
  const TaskCounters counters;
  std::memcpy(target, &header, sizeof header);
  std::memcpy(target + sizeof header, &counters, sizeof counters);
  put(offsets.items, schedule.items);
  put(offsets.queries, schedule.queries);
  put(offsets.pages, schedule.pages);
  put(offsets.merges, schedule.merges);
}

class CudaExecutor final : public Executor {
 public:
  CudaExecutor(const Card& card, PlanMemory& memory, const Heads& heads)
      : card_(card), memory_(memory), heads_(heads), family_(choose_family(card, heads)) {}

  [[nodiscard]] MachineModel model() const override { return machine_model(family_, card_, heads_); }

  void reserve(const ScheduleSize& room) override { room_ = room; }

  void load(Schedule schedule, Stream requested) override {
    const DeviceScope scope(card_.index);
    const OutsideCapture outside;
    const bool is_capturing = capturing_graph(native(requested)) != nullptr;
    if (is_capturing && room_ && block_) {
      throw ValueError(
          "Plan.update: an update of a plan with a capacity cannot be captured; call it between replays");
    }
    cudaStream_t stream = is_capturing ? memory_.beside_capture() : native(requested);

    const ScheduleSize size = room_.value_or(schedule.size());
    const Offsets offsets(size, heads_);
    std::shared_ptr<Block> block = block_;
    if (!block || (!room_ && !block->can_take(offsets.end))) {
      // A plan that is updated grows step by step, so it gets room to spare.
      block = memory_.allocate(block ? offsets.end + offsets.end / 2 : offsets.end, stream);
    }
    memory_.upload(
        *block, offsets.pages + bytes_in(schedule.pages),
        [&](std::byte* target) { serialize(schedule, offsets, target); }, stream);
    block_ = std::move(block);
    point_at(schedule, size, offsets);
  }

  void attend(const AttendArguments& arguments, Stream stream) override {
    const DeviceScope scope(card_.index);
    const Queue queue{card_, native(stream)};
    run_.arguments = arguments;
    merge_.result = arguments.result;
    const auto enqueue = [&] {
      if (run_.schedule.tasks > 0) cuda::attend(family_, run_, queue);
      if (merge_.rows > 0) merge_partials(merge_, queue);
    };
    cudaGraph_t graph = capturing_graph(queue.stream);
    was_captured_ = graph != nullptr;
    if (was_captured_) {
      block_->lend_to(graph);
      enqueue();
    } else {
      block_->use(queue.stream, enqueue);
    }
  }

  [[nodiscard]] bool was_captured() const override { return was_captured_; }

 private:
  /// With room reserved, nothing here depends on the schedule.
  void point_at(const Schedule& schedule, const ScheduleSize& size, const Offsets& offsets) {
    const auto has_one_page = [&](const WorkItem& item) { return item.key_end <= schedule.page_size; };
    run_.schedule = {.items = at<WorkItem>(offsets.items),
                     .queries = at<TileQuery>(offsets.queries),
                     .pages = at<int32_t>(offsets.pages),
                     .page_size = schedule.page_size,
                     .tasks = size.items * schedule.slicing.count,
                     .slicing = schedule.slicing};
    run_.partials = Partials::over(at<float>(offsets.workspace), size.slots, heads_);
    run_.header = at<PlanHeader>(0);
    run_.counters = at<TaskCounters>(sizeof(PlanHeader));
    run_.follows_updates = room_.has_value();
    // This chooses a kernel, which an invariant plan must do alike for every batch.
    run_.has_one_page_items =
        !room_ && !heads_.is_invariant && std::ranges::all_of(schedule.items, has_one_page);
    merge_ = run_.partials.merge(at<MergeRow>(offsets.merges), size.merges, {});
    if (room_) merge_.live_rows = {.data = at<std::byte>(offsetof(PlanHeader, merges))};
  }

  template <typename Entry>
  [[nodiscard]] Entry* at(size_t offset) const {
    return reinterpret_cast<Entry*>(block_->data() + offset);
  }

  const Card& card_;
  PlanMemory& memory_;
  Heads heads_;
  Family family_;
  std::optional<ScheduleSize> room_;
  std::shared_ptr<Block> block_;
  Run run_{};
  MergeArguments merge_;
  bool was_captured_ = false;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Card& card, PlanMemory& memory, const Heads& heads) {
  return std::make_unique<CudaExecutor>(card, memory, heads);
}

}  // namespace cascadekv::cuda
