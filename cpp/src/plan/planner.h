// page table -> prefix forest -> segments -> tiles -> pieces -> schedule
#pragma once

#include "cascadekv/attention.h"
#include "contract/machine_model.h"
#include "contract/schedule.h"

namespace cascadekv::planner {

/// What a run must provide.
struct Demands {
  int32_t rows = 0;
  int32_t page_size = 1;
  int32_t highest_page = -1;
};

struct Planned {
  Schedule schedule;
  Demands demands;
  Description description;
  std::optional<ScheduleSize> room;  ///< With a capacity: what this schedule and all later ones fit in.
};

/// Throws ValueError for a bad batch or option, with a message that lacks the name of the call.
/// `room` is that of the plan's first schedule, if this is a later one.
Planned make_plan(const Batch& batch, const PlanOptions& options, const Heads& heads,
                  const MachineModel& machine, std::optional<ScheduleSize> room = {});

}  // namespace cascadekv::planner
