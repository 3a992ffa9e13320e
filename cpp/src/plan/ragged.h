// Plans requests whose keys lie back to back, without pages.
#pragma once

#include "plan/planner.h"

namespace cascadekv::planner {

/// The page size under which unpaged K and V are one page.
inline constexpr int32_t kWholeArray = kMaxCount;

/// make_plan for a Ragged table.
Planned plan_ragged(const Ragged& ragged, std::optional<std::span<const int32_t>> q_lens, PlanOptions options,
                    const Heads& heads, const MachineModel& machine, std::optional<ScheduleSize> room);

}  // namespace cascadekv::planner
