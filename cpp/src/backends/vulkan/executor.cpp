#include "backends/vulkan/executor.h"

#include "backends/vulkan/launches.h"
#include "backends/vulkan/operations.h"
#include "backends/vulkan/tables.h"
#include "contract/partials.h"

namespace cascadekv::vulkan {
namespace {

class VulkanExecutor final : public Executor {
 public:
  VulkanExecutor(Gpu& gpu, const Heads& heads)
      : gpu_(gpu), heads_(heads), kernel_(choose_kernel(gpu.card, heads)) {}

  [[nodiscard]] MachineModel model() const override { return kernel_.model; }
  [[nodiscard]] std::string_view kernel() const override { return kernel_.family; }

  void load(Schedule schedule, Stream /*stream*/) override {
    check_not_forked();
    Launches launches = make_launches(gpu_.card, kernel_, heads_.qk_dim, schedule);
    Tables tables;
    const size_t items = tables.add(schedule.items);
    const size_t queries = tables.add(schedule.queries);
    const size_t pages = tables.add(schedule.pages);
    const size_t merges = tables.add(schedule.merges);
    const size_t carry = tables.size();
    const size_t workspace = carry + launches.carry_bytes;
    const size_t end = workspace + Partials::floats_for(schedule.slots, heads_) * sizeof(float) + 1;

    // A plan that is updated grows step by step, so it gets room to spare.
    const bool fits = end <= capacity_;
    const size_t capacity = fits ? capacity_ : end + std::min(capacity_, end) / 2;
    std::shared_ptr<void> memory = fits ? memory_ : gpu_.memory.allocate(capacity);
    gpu_.upload(memory.get(), tables.data(), tables.size());

    memory_ = std::move(memory);
    capacity_ = capacity;
    launches_ = std::move(launches.list);
    partials_ = Partials::over(at<float>(workspace), schedule.slots, heads_);
    merges_ = at<MergeRow>(merges);
    merge_count_ = schedule.size().merges;
    block_ = {.items = at<WorkItem>(items),
              .queries = at<TileQuery>(queries),
              .pages = at<int32_t>(pages),
              .partial_values = partials_.out,
              .partial_lse = partials_.lse,
              .carry = at<void>(carry),
              .slicing = schedule.slicing,
              .q_heads = heads_.q_heads,
              .dim = heads_.qk_dim,
              .page_size = schedule.page_size,
              .leg_keys = kernel_.leg_keys};
  }

  void attend(const AttendArguments& arguments, Stream /*stream*/) override {
    check_not_forked();
    block_.q = arguments.q;
    block_.k = arguments.cache.k;
    block_.v = arguments.cache.v;
    block_.k_scale = arguments.cache.k_scale;
    block_.v_scale = arguments.cache.v_scale;
    block_.mask = arguments.mask;
    block_.mask_columns = arguments.mask_columns;
    block_.result = arguments.result;
    block_.scale = arguments.scale;
    block_.softcap = arguments.softcap;

    // Every pipeline is compiled before anything is queued, so a failure writes nothing.
    dispatches_.clear();
    for (const Launch& launch : launches_) {
      VkPipeline pipeline =
          gpu_.pipelines.get(kernel_.shader, kernel_.variant_for(launch.tile_class, arguments));
      dispatches_.push_back(
          {pipeline, bytes_of(block_), launch.part, launch.tasks, launch.time, launch.overlaps});
    }
    MergeBlock merge_block{};
    if (merge_count_ > 0) {
      add_merge(gpu_, partials_.merge(merges_, merge_count_, arguments.result), merge_block, dispatches_);
    }
    gpu_.queue.dispatch(dispatches_);
  }

 private:
  template <typename Entry>
  [[nodiscard]] Entry* at(size_t offset) const {
    return std::bit_cast<Entry*>(std::bit_cast<uint64_t>(memory_.get()) + offset);
  }

  Gpu& gpu_;
  Heads heads_;
  Kernel kernel_;
  std::shared_ptr<void> memory_;
  size_t capacity_ = 0;
  std::vector<Launch> launches_;
  Partials partials_;
  const MergeRow* merges_ = nullptr;
  int32_t merge_count_ = 0;
  AttendBlock block_{};
  std::vector<Dispatch> dispatches_;
};

}  // namespace

std::unique_ptr<Executor> make_executor(Gpu& gpu, const Heads& heads) {
  return std::make_unique<VulkanExecutor>(gpu, heads);
}

}  // namespace cascadekv::vulkan
