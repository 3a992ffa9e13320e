// Cuts a schedule into dispatches: one pipeline each, and short enough for any watchdog.
#pragma once

#include <vector>

#include "backends/vulkan/families.h"

namespace cascadekv::vulkan {

struct Launch {
  size_t tile_class;
  Part part;
  uint32_t tasks;
  double time;
  bool overlaps;
};

struct Launches {
  std::vector<Launch> list;
  size_t carry_bytes = 0;  ///< For the running states of tasks that take several legs.
};

/// Also reorders the schedule's items, so that those of one pipeline are consecutive.
Launches make_launches(const Card& card, const Kernel& kernel, int32_t dim, Schedule& schedule);

}  // namespace cascadekv::vulkan
