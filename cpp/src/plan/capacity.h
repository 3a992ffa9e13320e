// Which batches a plan's capacity admits, and its room: the size of the buffers that all their schedules use.
#pragma once

#include "plan/costs.h"
#include "plan/requests.h"

namespace cascadekv::planner {

/// Throws ValueError for a batch past the capacity.
void check_capacity(const Capacity& capacity, const Batch& batch, const Requests& requests);

/// The same for a batch whose table is not known yet. Returns its rows.
int32_t checked_rows(const Capacity& capacity, int32_t requests,
                     std::optional<std::span<const int32_t>> q_lens);

/// The room for options.capacity. Any batch with no more levels than `first` fits in it, if nothing is shared
/// and only what max_item_keys or batch invariance requires is split. Nearly any fits as it would be planned
/// without a capacity.
ScheduleSize room_for(const Batch& first, const PlanOptions& options, int32_t page_size, const Costs& costs);
/// The part of a capacity's room that a table of at most `entries` needs.
ScheduleSize room_for_entries(ScheduleSize room, const Capacity& capacity, int64_t entries);

}  // namespace cascadekv::planner
