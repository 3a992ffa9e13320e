// What a plan's capacity admits, and the room that its schedules get.
#pragma once

#include "plan/costs.h"
#include "plan/requests.h"

namespace cascadekv::planner {

/// Throws ValueError for a batch past the capacity.
void check_capacity(const Capacity& capacity, const Batch& batch, const Requests& requests);

/// Enough for any batch of the form of `first` if nothing is shared or split, and for nearly any otherwise.
ScheduleSize room_for(const Capacity& capacity, const Batch& first, const Requests& requests,
                      const PlanOptions& options, const Costs& costs);

}  // namespace cascadekv::planner
