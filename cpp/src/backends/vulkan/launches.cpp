#include "backends/vulkan/launches.h"

#include <algorithm>

#include "backends/vulkan/queue.h"

namespace cascadekv::vulkan {
namespace {

constexpr int64_t kMaxCarryBytes = int64_t{64} << 20U;
constexpr double kTypicalElementBytes = 2;

class LaunchBuilder {
 public:
  LaunchBuilder(const PhysicalDevice& physical, const Kernel& kernel, const Heads& heads, Schedule& schedule)
      : physical_(physical),
        kernel_(kernel),
        model_(kernel.model),
        heads_(heads),
        items_(schedule.items),
        slicing_(schedule.slicing) {}

  Launches run() {
    group_items();
    // Consecutive tasks of one pipeline go into the open launch until it is full.
    Launch open{};
    int32_t passes = 0;
    for (const WorkItem& item : items_) {
      const size_t tile_class = class_of(item);
      const double time = time_of(item);
      if (open.tasks > 0 && pipeline_of(tile_class) != open.tile_class) close(open, passes);
      for (int64_t left = slicing_.count; left > 0;) {
        if (open.tasks == 0) open.tile_class = pipeline_of(tile_class);
        const int64_t taken = std::min(left, room_in(open, std::max(passes, passes_of(item)), time));
        if (taken <= 0) {
          close(open, passes);
          continue;
        }
        open.tasks += taken;
        open.time += time * taken;
        passes = std::max(passes, passes_of(item));
        left -= taken;
      }
    }
    if (open.tasks > 0) close(open, passes);
    return std::move(launches_);
  }

 private:
  [[nodiscard]] size_t class_of(const WorkItem& item) const {
    return &model_.tile_for(item.queries * slicing_.width) - model_.tiles.data();
  }

  /// Tile classes with the same specialization share a pipeline, which is known by the last of them.
  [[nodiscard]] size_t pipeline_of(size_t tile_class) const {
    const auto& specializations = kernel_.specializations;
    while (tile_class + 1 < specializations.size() &&
           specializations[tile_class + 1] == specializations[tile_class])
      ++tile_class;
    return tile_class;
  }

  [[nodiscard]] int32_t passes_of(const WorkItem& item) const {
    return ceil_div(item.key_end - item.key_begin, kernel_.pass_keys);
  }

  /// What one pass of one task adds to a dispatch that fills the device.
  [[nodiscard]] double time_of(const WorkItem& item) const {
    const TileClass& kind = model_.tiles[class_of(item)];
    const int32_t keys = std::min(item.key_end - item.key_begin, kernel_.pass_keys);
    return std::max(
        (kind.per_task + kind.per_key * keys) / model_.workers,
        kTypicalElementBytes * (heads_.qk_dim + heads_.v_dim) * keys / model_.bytes_per_ns / item.band_size);
  }

  /// As carry_of in shaders/tasks.glsl lays it out.
  [[nodiscard]] int64_t carry_per_task(size_t tile_class) const {
    return int64_t{16} * kernel_.specializations[tile_class].rows * (1 + ceil_div(heads_.v_dim, 4));
  }

  /// How many more tasks a launch can take. It may always have one wave of workgroups, however long that
  /// runs.
  [[nodiscard]] int64_t room_in(const Launch& launch, int32_t passes, double time) const {
    int64_t most = launch.tasks + static_cast<int64_t>((kMaxSubmissionTime - launch.time) / time);
    if (passes > 1) most = std::min(most, kMaxCarryBytes / carry_per_task(launch.tile_class));
    return std::min<int64_t>(std::max<int64_t>(most, model_.workers),
                             physical_.limits.maxComputeWorkGroupCount[0]) -
           launch.tasks;
  }

  /// Sorts by pipeline, with the widest and most costly tiles first. A band is cut where its items differ in
  /// pipeline or in their number of passes.
  void group_items() {
    const auto pipeline = [&](const WorkItem& item) { return pipeline_of(class_of(item)); };
    std::ranges::stable_sort(items_, std::greater{}, pipeline);
    const auto band = [&](const WorkItem& item) {
      return std::tuple(item.band_begin, pipeline(item), passes_of(item));
    };
    for (size_t begin = 0, end = 0; begin < items_.size(); begin = end) {
      while (end < items_.size() && band(items_[end]) == band(items_[begin])) ++end;
      for (size_t index = begin; index < end; ++index) {
        items_[index].band_begin = static_cast<int32_t>(begin);
        items_[index].band_size = static_cast<int32_t>(end - begin);
      }
    }
  }

  /// Emits the open launch once for each pass. All launches of several passes use the same carry buffer, so
  /// they cannot overlap.
  void close(Launch& open, int32_t& passes) {
    for (open.push_constants.pass = 0; open.push_constants.pass < passes; ++open.push_constants.pass) {
      open.overlaps = passes == 1 && !launches_.list.empty();
      launches_.list.push_back(open);
    }
    if (passes > 1) {
      launches_.carry_bytes =
          std::max<size_t>(launches_.carry_bytes, open.tasks * carry_per_task(open.tile_class));
    }
    open = {.push_constants = {.first_group = open.push_constants.first_group + open.tasks}};
    passes = 0;
  }

  const PhysicalDevice& physical_;
  const Kernel& kernel_;
  const MachineModel& model_;
  const Heads& heads_;
  std::vector<WorkItem>& items_;
  HeadSlicing slicing_;
  Launches launches_;
};

}  // namespace

Launches make_launches(const PhysicalDevice& physical, const Kernel& kernel, const Heads& heads,
                       Schedule& schedule) {
  return LaunchBuilder(physical, kernel, heads, schedule).run();
}

}  // namespace cascadekv::vulkan
