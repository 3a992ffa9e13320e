// page table -> prefix forest -> segments -> tiles -> pieces -> schedule
#pragma once

#include "cascadekv/attention.h"
#include "contract/machine_model.h"
#include "contract/schedule.h"
#include "plan/forest.h"

namespace cascadekv::planner {

/// What a schedule needs of the arrays that it runs on.
struct Demands {
  int32_t rows = 0;
  int32_t page_size = 1;
  int32_t highest_page = -1;
  /// If K and V are unpaged, the tokens that they must hold. They are read as one page, or with a page_size
  /// of 1 as a page for each token.
  std::optional<int32_t> unpaged_tokens{};

  /// Why a plan that ran with `pool_pages` cannot take this batch, if it cannot.
  [[nodiscard]] std::optional<std::string> excess_over(int64_t pool_pages) const;
};

struct Planned {
  Schedule schedule;
  Demands demands;
  Description description;
  std::optional<ScheduleSize>
      room;  ///< With a capacity: the size that this schedule and all later ones fit in.
};

/// make_forest and then schedule_forest, within the room of the capacity if there is one.
/// `room` is that of the plan's first schedule, if this is a later one.
/// Throws ValueError for a bad batch or option. The caller adds its own name to the message.
Planned make_plan(const Batch& batch, const PlanOptions& options, const Heads& heads,
                  const MachineModel& machine, std::optional<ScheduleSize> room = {});

/// The stages after the forest, which depend on the heads and the machine. With heads.is_invariant and
/// num_splits, the forest must have been made with Share::off.
Planned schedule_forest(const Forest& forest, Share share, std::optional<int64_t> num_splits,
                        const Heads& heads, const MachineModel& machine);

}  // namespace cascadekv::planner
