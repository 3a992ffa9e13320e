#include "backends/vulkan/launches.h"

#include <algorithm>

#include "backends/vulkan/queue.h"

namespace cascadekv::vulkan {
namespace {

constexpr int64_t kMostCarryBytes = int64_t{64} << 20U;

class Cutter {
 public:
  Cutter(const Card& card, const Kernel& kernel, int32_t dim, Schedule& schedule)
      : card_(card),
        kernel_(kernel),
        model_(kernel.model),
        dim_(dim),
        items_(schedule.items),
        slicing_(schedule.slicing) {}

  Launches run() {
    group_items();
    // Consecutive tasks of one pipeline gather until they fill a dispatch.
    Launch open{};
    int32_t legs = 0;
    for (const WorkItem& item : items_) {
      const size_t tile_class = class_of(item);
      const double time = time_of(item);
      if (open.tasks > 0 && pipeline_of(tile_class) != open.tile_class) close(open, legs);
      for (int64_t left = slicing_.count; left > 0;) {
        if (open.tasks == 0) open.tile_class = pipeline_of(tile_class);
        const int64_t taken = std::min(left, room_in(open, std::max(legs, legs_of(item)), time));
        if (taken <= 0) {
          close(open, legs);
          continue;
        }
        open.tasks += taken;
        open.time += time * taken;
        legs = std::max(legs, legs_of(item));
        left -= taken;
      }
    }
    if (open.tasks > 0) close(open, legs);
    return std::move(launches_);
  }

 private:
  [[nodiscard]] size_t class_of(const WorkItem& item) const {
    return &model_.tile_for(item.queries * slicing_.width) - model_.tiles.data();
  }

  /// Tile classes may have the same variant, and then go by the last of them.
  [[nodiscard]] size_t pipeline_of(size_t tile_class) const {
    const auto& variants = kernel_.variants;
    while (tile_class + 1 < variants.size() && variants[tile_class + 1] == variants[tile_class]) ++tile_class;
    return tile_class;
  }

  [[nodiscard]] int32_t legs_of(const WorkItem& item) const {
    return ceil_div(item.key_end - item.key_begin, kernel_.leg_keys);
  }

  /// What one leg of one task adds to a dispatch that fills the device.
  [[nodiscard]] double time_of(const WorkItem& item) const {
    const TileClass& kind = model_.tiles[class_of(item)];
    const int32_t keys = std::min(item.key_end - item.key_begin, kernel_.leg_keys);
    return std::max((kind.per_task + kind.per_key * keys) / model_.workers,
                    4.0 * dim_ * keys / model_.bytes_per_ns / item.band_size);
  }

  [[nodiscard]] int64_t carry_per_task(size_t tile_class) const {
    return int64_t{16} * kernel_.variants[tile_class].rows * (1 + ceil_div(dim_, 4));
  }

  /// A dispatch may always fill the device once.
  [[nodiscard]] int64_t room_in(const Launch& launch, int32_t legs, double time) const {
    int64_t most = launch.tasks + static_cast<int64_t>((kLongestSubmission - launch.time) / time);
    if (legs > 1) most = std::min(most, kMostCarryBytes / carry_per_task(launch.tile_class));
    return std::min<int64_t>(std::max<int64_t>(most, model_.workers),
                             card_.limits.maxComputeWorkGroupCount[0]) -
           launch.tasks;
  }

  /// The widest first, since they are the most costly. Bands stay together, but never mix pipelines or legs.
  void group_items() {
    const auto pipeline = [&](const WorkItem& item) { return pipeline_of(class_of(item)); };
    std::ranges::stable_sort(items_, std::greater{}, pipeline);
    const auto band = [&](const WorkItem& item) {
      return std::tuple(item.band_begin, pipeline(item), legs_of(item));
    };
    for (size_t begin = 0, end = 0; begin < items_.size(); begin = end) {
      while (end < items_.size() && band(items_[end]) == band(items_[begin])) ++end;
      for (size_t index = begin; index < end; ++index) {
        items_[index].band_begin = static_cast<int32_t>(begin);
        items_[index].band_size = static_cast<int32_t>(end - begin);
      }
    }
  }

  /// Launches of several legs all use the one carry, so they wait for what came before.
  void close(Launch& open, int32_t& legs) {
    for (open.part.leg = 0; open.part.leg < legs; ++open.part.leg) {
      open.overlaps = legs == 1 && !launches_.list.empty();
      launches_.list.push_back(open);
    }
    if (legs > 1) {
      launches_.carry_bytes =
          std::max<size_t>(launches_.carry_bytes, open.tasks * carry_per_task(open.tile_class));
    }
    open = {.part = {.first_group = open.part.first_group + open.tasks}};
    legs = 0;
  }

  const Card& card_;
  const Kernel& kernel_;
  const MachineModel& model_;
  int32_t dim_;
  std::vector<WorkItem>& items_;
  HeadSlicing slicing_;
  Launches launches_;
};

}  // namespace

Launches make_launches(const Card& card, const Kernel& kernel, int32_t dim, Schedule& schedule) {
  return Cutter(card, kernel, dim, schedule).run();
}

}  // namespace cascadekv::vulkan
