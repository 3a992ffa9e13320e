#include "backends/cuda/executor.h"

#include <cstddef>
#include <optional>

#include "backends/cuda/families.h"
#include "backends/cuda/late_planning.h"
#include "backends/cuda/schedule_block.h"
#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::cuda {
namespace {

class CudaExecutor final : public Executor {
 public:
  CudaExecutor(const Card& card, PlanMemory& memory, const Heads& heads)
      : card_(card),
        memory_(memory),
        heads_(heads),
        family_(choose_family(card, heads)),
        kernel_{name_of(family_)},
        uploaded_(card.index) {}

  [[nodiscard]] MachineModel model() const override { return machine_model(family_, card_, heads_); }
  [[nodiscard]] cascadekv::KernelChoice kernel() const override { return kernel_; }
  [[nodiscard]] bool was_captured() const override { return was_captured_; }

  bool reserve(const ScheduleSize& room) override {
    room_ = room;
    return true;
  }

  void load(Schedule schedule, Stream requested) override {
    const ContextScope scope(card_.index);
    const OutsideCapture outside;
    const bool is_capturing = static_cast<bool>(Capture::of(native(requested)));
    if (block_ && room_ && is_capturing) {
      throw ValueError(
          "Plan.update: an update of a plan with a capacity cannot be captured; call it between replays");
    }
    if (block_ && !room_ && block_->is_in_graph()) {
      throw ValueError(
          "Plan.update: a CUDA graph has captured this plan, and would go on replaying the old step; make "
          "the "
          "plan with a capacity, or destroy the graph first");
    }
    if (const size_t bytes = workspace_bytes(schedule.slots); bytes > card_.memory) {
      throw MemoryError(text("the step needs a workspace of ", bytes, " bytes, more than the device has"));
    }
    cudaStream_t stream = is_capturing ? memory_.beside_capture() : native(requested);

    const ScheduleSize size = room_.value_or(schedule.size());
    const Offsets offsets(size);
    std::shared_ptr<Block> block = block_;
    if (!block || is_capturing || block->bytes() < offsets.end) {
      // A plan that is updated grows step by step, so it gets room to spare.
      block = memory_.allocate(scope, block ? offsets.end + offsets.end / 2 : offsets.end, stream);
    }
    const ScheduleSections sections(schedule, offsets);
    block->use(scope, stream, [&] { memory_.uploader().upload(block->data(), sections.list(), stream); });
    uploaded_.record(stream);
    block_ = std::move(block);
    point_at(schedule, size, offsets);
  }

  void queue_load(const BlockTableView& table, const ScheduleSize& room, const LatePlanner& plan,
                  Stream requested) override {
    const ContextScope scope(card_.index);
    const OutsideCapture outside;
    cudaStream_t stream = native(requested);
    if (Capture::of(stream))
      throw ValueError("Plan.queue_update: it cannot be captured; call it between replays");
    block_->use(scope, stream, [&] {
      plan_on_stream(table, plan, Offsets(room), block_->data(), memory_.uploader(), stream);
    });
    uploaded_.record(stream);
    slots_ = room.slots;
  }

  void wait_for_load() const override {
    const ContextScope scope(card_.index);
    const OutsideCapture outside;
    check(cudaEventSynchronize(uploaded_.get()), "finish uploading a plan");
  }

  void attend(const AttendArguments& arguments, Stream stream, Allocator* allocator) override {
    const ContextScope scope(card_.index);
    const Queue queue{card_, native(stream)};
    const Capture capture = Capture::of(queue.stream);
    was_captured_ = static_cast<bool>(capture);
    // A replay may meet any later schedule, but other runs need room only for this one.
    const int32_t slots = capture ? size_.slots : slots_;
    const size_t bytes = workspace_bytes(slots);

    std::shared_ptr<void> borrowed;
    if (bytes > 0 && (allocator != nullptr || !capture)) {
      borrowed = (allocator != nullptr ? *allocator : memory_.pool())
                     .allocate(bytes, {DeviceKind::cuda, card_.index}, stream);
    }
    if (!capture) {
      block_->use(scope, queue.stream, [&] { enqueue(arguments, counters_, borrowed.get(), slots, queue); });
      return;
    }
    wait_for_load();  // A graph cannot depend on work outside it.
    // Graphs may replay at the same time as each other and as eager runs, so each has counters of its own.
    std::byte* scratch = memory_.graph_scratch(
        scope, capture, queue.stream, Offsets::kAlignment + (borrowed ? 0 : bytes), sizeof(TaskCounters));
    PlanMemory::lend_to_graph(block_, capture.graph);
    enqueue(arguments, reinterpret_cast<TaskCounters*>(scratch),
            borrowed ? borrowed.get() : scratch + Offsets::kAlignment, slots, queue);
  }

 private:
  [[nodiscard]] size_t workspace_bytes(int32_t slots) const {
    return Partials::floats_for(slots, heads_) * sizeof(float);
  }

  /// With room reserved, no launch parameter depends on the schedule.
  void point_at(const Schedule& schedule, const ScheduleSize& size, const Offsets& offsets) {
    const auto has_one_page = [&](const WorkItem& item) { return item.key_end <= schedule.page_size; };
    run_.schedule = {.items = at<WorkItem>(offsets.items),
                     .queries = at<TileQuery>(offsets.queries),
                     .pages = at<int32_t>(offsets.pages),
                     .page_size = schedule.page_size,
                     .tasks = size.items * schedule.slicing.count,
                     .slicing = schedule.slicing};
    run_.by_page_size = Divisor(schedule.page_size);
    run_.header = at<PlanHeader>(offsets.header);
    run_.follows_updates = room_.has_value();
    run_.planned_short_items = schedule.short_items;
    // These choose a kernel, which a graph or an invariant plan must do alike for every batch.
    const bool may_specialize = !room_ && !heads_.is_invariant;
    run_.has_one_page_items = may_specialize && std::ranges::all_of(schedule.items, has_one_page);
    run_.max_item_keys = may_specialize ? 0 : kMaxCount;
    for (const WorkItem& item : schedule.items) {
      run_.max_item_keys = std::max(run_.max_item_keys, item.key_end - item.key_begin);
    }
    counters_ = at<TaskCounters>(offsets.counters);
    merges_ = at<MergeRow>(offsets.merges);
    size_ = size;
    slots_ = schedule.slots;
  }

  /// `workspace` has room for `slots` partial states.
  void enqueue(const AttendArguments& arguments, TaskCounters* counters, void* workspace, int32_t slots,
               const Queue& queue) {
    run_.arguments = arguments;
    run_.counters = counters;
    run_.partials = Partials::over(static_cast<float*>(workspace), slots, heads_);
    if (run_.schedule.tasks > 0) {
      const auto [family, variant, fallback_cause] = cuda::attend(family_, run_, queue);
      kernel_ = {name_of(family), variant, fallback_cause};
    }
    if (size_.merges == 0) return;
    MergeArguments merge = run_.partials.merge(merges_, size_.merges, arguments.result);
    merge.sets = size_.slots;  // It shapes the launch, and an eager run must give the bits of a replay.
    if (room_) merge.live_rows = {.data = &run_.header->merges};
    merge_partials(merge, queue);
  }

  template <typename Entry>
  [[nodiscard]] Entry* at(size_t offset) const {
    return reinterpret_cast<Entry*>(block_->data() + offset);
  }

  const Card& card_;
  PlanMemory& memory_;
  Heads heads_;
  Family family_;
  cascadekv::KernelChoice kernel_;
  std::optional<ScheduleSize> room_;
  std::shared_ptr<Block> block_;
  Event uploaded_;
  Run run_{};
  TaskCounters* counters_ = nullptr;
  const MergeRow* merges_ = nullptr;
  ScheduleSize size_;  // The room, or else that of the schedule.
  int32_t slots_ = 0;  // Of the schedule, or of the room while only the device knows the schedule.
  bool was_captured_ = false;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Card& card, PlanMemory& memory, const Heads& heads) {
  return std::make_unique<CudaExecutor>(card, memory, heads);
}

}  // namespace cascadekv::cuda
