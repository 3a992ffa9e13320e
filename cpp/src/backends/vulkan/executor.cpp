#include "backends/vulkan/executor.h"

#include <cmath>

#include "backends/vulkan/launches.h"
#include "backends/vulkan/operations.h"
#include "backends/vulkan/tables.h"
#include "contract/partials.h"

namespace cascadekv::vulkan {
namespace {

/// A GPU may read a subnormal scale as 0, although a large k_scale can make up for it. So it is sent as a
/// normal number and a power of two.
constexpr float kSubnormalScaleFactor = 0x1p-64F;

class VulkanExecutor final : public Executor {
 public:
  VulkanExecutor(Gpu& gpu, const Heads& heads)
      : gpu_(gpu), heads_(heads), kernel_(choose_kernel(gpu.physical, heads)) {}

  [[nodiscard]] MachineModel model() const override { return kernel_.model; }
  [[nodiscard]] KernelChoice kernel() const override { return {kernel_.family}; }

  void load(Schedule schedule, Stream /*stream*/) override {
    check_not_forked();
    Launches launches = make_launches(gpu_.physical, kernel_, heads_, schedule);
    Tables tables;
    const size_t items = tables.add(schedule.items);
    const size_t queries = tables.add(schedule.queries);
    const size_t pages = tables.add(schedule.pages);
    const size_t merges = tables.add(schedule.merges);
    SharedWorkspace::Lease workspace = lease_workspace(launches, schedule.slots);
    std::shared_ptr<void> memory = gpu_.memory.allocate(tables.size());
    gpu_.upload(memory.get(), tables.data(), tables.size());

    // Nothing below throws.
    tables_ = std::move(memory);
    retained_workspace_ = std::move(workspace.retained);
    launches_ = std::move(launches);
    size_ = schedule.size();
    merges_ = address_at<MergeRow>(tables_, merges);
    uniforms_ = {.items = address_at<WorkItem>(tables_, items),
                 .queries = address_at<TileQuery>(tables_, queries),
                 .pages = address_at<int32_t>(tables_, pages),
                 .slicing = schedule.slicing,
                 .q_heads = heads_.q_heads,
                 .qk_dim = heads_.qk_dim,
                 .v_dim = heads_.v_dim,
                 .page_size = schedule.page_size,
                 .pass_keys = kernel_.pass_keys};
  }

  /// Whatever can fail, such as compiling a pipeline, comes before anything is queued.
  void attend(const AttendArguments& arguments, Stream /*stream*/, Allocator* /*allocator*/) override {
    check_not_forked();
    const SharedWorkspace::Lease workspace = lease_workspace(launches_, size_.slots);
    retained_workspace_ = workspace.retained;
    const Partials partials =
        Partials::over(address_at<float>(workspace.memory, launches_.carry_bytes), size_.slots, heads_);
    const CacheView& cache = arguments.cache;
    const Destination& result = arguments.result;
    uniforms_.q = arguments.q;
    uniforms_.k = cache.k;
    uniforms_.v = cache.v;
    uniforms_.k_scale = cache.k_scale;
    uniforms_.v_scale = cache.v_scale;
    uniforms_.mask = arguments.mask;
    uniforms_.mask_columns = arguments.mask_columns;
    uniforms_.alibi_slopes = arguments.alibi_slopes;
    uniforms_.result = result;
    uniforms_.partial_out = partials.out;
    uniforms_.partial_lse = partials.lse;
    uniforms_.carry = workspace.memory.get();
    uniforms_.scale_factor = std::isnormal(arguments.scale) ? 1 : kSubnormalScaleFactor;
    uniforms_.scale = arguments.scale / uniforms_.scale_factor;
    uniforms_.softcap = arguments.softcap;

    dispatches_.clear();
    for (const Launch& launch : launches_.list) {
      VkPipeline pipeline =
          gpu_.pipelines.get(kernel_.shader, kernel_.specialize(launch.tile_class, arguments));
      dispatches_.push_back(
          {pipeline, bytes_of(uniforms_), launch.push_constants, launch.tasks, launch.time, launch.overlaps});
    }
    MergeUniforms merge_uniforms{};
    if (size_.merges > 0) {
      MergeArguments merge = partials.merge(merges_, size_.merges, result);
      merge.lse_to_log2 = kLog2E;  // The attention shaders write natural logarithms.
      add_merge(gpu_, merge, merge_uniforms, dispatches_);
    }
    gpu_.queue.dispatch(dispatches_);
    gpu_.wait_if_exposed({arguments.q.data, cache.k.data, cache.v.data, cache.k_scale.each,
                          cache.v_scale.each, arguments.mask.data, result.out.data, result.lse.data,
                          result.sinks.data, arguments.alibi_slopes});
  }

 private:
  /// It holds the carry buffer, and then the partial states.
  SharedWorkspace::Lease lease_workspace(const Launches& launches, int32_t slots) {
    return gpu_.lease_workspace(launches.carry_bytes + Partials::floats_for(slots, heads_) * sizeof(float));
  }

  Gpu& gpu_;
  Heads heads_;
  Kernel kernel_;
  std::shared_ptr<void> tables_;  // The schedule, on the device.
  std::shared_ptr<void> retained_workspace_;
  Launches launches_;
  ScheduleSize size_;
  const MergeRow* merges_ = nullptr;
  AttendUniforms uniforms_{};
  std::vector<Dispatch> dispatches_;  // A member so that its memory is reused.
};

}  // namespace

std::unique_ptr<Executor> make_executor(Gpu& gpu, const Heads& heads) {
  return std::make_unique<VulkanExecutor>(gpu, heads);
}

}  // namespace cascadekv::vulkan
