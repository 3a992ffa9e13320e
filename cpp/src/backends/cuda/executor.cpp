#include "backends/cuda/executor.h"

#include <cstring>

#include "backends/cuda/families.h"

namespace cascadekv::cuda {
namespace {

template <typename Entry>
size_t bytes_in(const std::vector<Entry>& entries) {
  return entries.size() * sizeof(Entry);
}

/// Where the parts of a plan lie in its block. The ticket counter comes first, and the workspace last.
struct Offsets {
  static constexpr size_t kAlignment = 256;

  Offsets(const Schedule& schedule, const Heads& heads)
      : queries(after(items, bytes_in(schedule.items))),
        pages(after(queries, bytes_in(schedule.queries))),
        merges(after(pages, bytes_in(schedule.pages))),
        workspace(after(merges, bytes_in(schedule.merges))),
        end(after(workspace, Partials::floats_for(schedule.slots, heads) * sizeof(float))) {}

  static size_t after(size_t offset, size_t bytes) { return round_up(offset + bytes, kAlignment); }

  size_t items = kAlignment;
  size_t queries;
  size_t pages;
  size_t merges;
  size_t workspace;
  size_t end;
};

void serialize(const Schedule& schedule, const Offsets& offsets, std::byte* target) {
  const auto put = [&](size_t offset, const auto& entries) {
    if (!entries.empty()) std::memcpy(target + offset, entries.data(), bytes_in(entries));
  };
  std::memset(target, 0, offsets.items);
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

  void load(Schedule schedule, Stream requested) override {
    const DeviceScope scope(card_.index);
    const OutsideCapture outside;
    const bool is_capturing = capturing_graph(native(requested)) != nullptr;
    cudaStream_t stream = is_capturing ? memory_.beside_capture() : native(requested);

    const Offsets offsets(schedule, heads_);
    std::shared_ptr<Block> block = block_;
    if (!block || !block->can_take(offsets.end)) {
      // A plan that is updated grows step by step, so it gets room to spare.
      block = memory_.allocate(block ? offsets.end + offsets.end / 2 : offsets.end, stream);
    }
    memory_.upload(
        *block, offsets.workspace, [&](std::byte* target) { serialize(schedule, offsets, target); }, stream);

    block_ = std::move(block);
    run_.schedule = schedule.view();
    run_.schedule.items = at<WorkItem>(offsets.items);
    run_.schedule.queries = at<TileQuery>(offsets.queries);
    run_.schedule.pages = at<int32_t>(offsets.pages);
    run_.partials = Partials::over(at<float>(offsets.workspace), schedule.slots, heads_);
    run_.tickets = at<unsigned>(0);
    merges_ = at<MergeRow>(offsets.merges);
    merge_count_ = static_cast<int32_t>(schedule.merges.size());
  }

  void attend(const AttendArguments& arguments, Stream stream) override {
    const DeviceScope scope(card_.index);
    const Queue queue{card_, native(stream)};
    run_.arguments = arguments;
    const auto enqueue = [&] {
      if (run_.schedule.tasks > 0) cuda::attend(family_, run_, queue);
      if (merge_count_ > 0) merge(run_.partials.merge(merges_, merge_count_, arguments.result), queue);
    };
    if (cudaGraph_t graph = capturing_graph(queue.stream)) {
      block_->lend_to(graph);
      enqueue();
    } else {
      block_->use(queue.stream, enqueue);
    }
  }

 private:
  template <typename Entry>
  [[nodiscard]] Entry* at(size_t offset) const {
    return reinterpret_cast<Entry*>(block_->data() + offset);
  }

  const Card& card_;
  PlanMemory& memory_;
  Heads heads_;
  Family family_;
  std::shared_ptr<Block> block_;
  Run run_{};
  const MergeRow* merges_ = nullptr;
  int32_t merge_count_ = 0;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Card& card, PlanMemory& memory, const Heads& heads) {
  return std::make_unique<CudaExecutor>(card, memory, heads);
}

}  // namespace cascadekv::cuda
