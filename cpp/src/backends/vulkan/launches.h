// Cuts a schedule into dispatches: one pipeline each, and short enough for the driver's watchdog.
#pragma once

#include <vector>

#include "backends/vulkan/families.h"

namespace cascadekv::vulkan {

/// One dispatch of an attention shader, with a workgroup for each task.
struct Launch {
  size_t tile_class;
  PushConstants push_constants;
  uint32_t tasks;
  double time;    ///< Estimated nanoseconds.
  bool overlaps;  ///< It need not wait for the launch before it.
};

struct Launches {
  std::vector<Launch> list;
  size_t carry_bytes = 0;  ///< For the online softmax states of tasks that take several passes.
};

/// Also reorders the schedule's items, so that those of one pipeline are consecutive.
Launches make_launches(const PhysicalDevice& physical, const Kernel& kernel, const Heads& heads,
                       Schedule& schedule);

}  // namespace cascadekv::vulkan
