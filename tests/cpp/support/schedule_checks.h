// What every schedule must satisfy, whatever the planner chose.
#pragma once

#include <gtest/gtest.h>

#include "plan/planner.h"
#include "support/scenario.h"

namespace cascadekv::test {

/// Each row meets each key that it sees exactly once, at the right slot, and no other key.
testing::AssertionResult covers_visible_keys(const Schedule& schedule, const Scenario& scenario);

/// Each query of a tile names its own request and position.
testing::AssertionResult names_requests_and_positions(const Schedule& schedule, const Scenario& scenario);

/// Every key that an item reads, masked or not, belongs to every request in its tile: the request lists that
/// slot, before its length and not behind the windows of all its queries.
testing::AssertionResult isolates_requests(const Schedule& schedule, const Scenario& scenario);

/// No item is empty, or has more keys than the machine can accumulate.
testing::AssertionResult keeps_items_within_limits(const Schedule& schedule, const MachineModel& machine);

/// Items read only slots that some query sees, and the demands name the highest page that they read.
testing::AssertionResult reads_only_live_slots(const planner::Planned& planned, const Scenario& scenario);

/// Each output row and partial state has one writer, and each partial state is merged into its own row.
testing::AssertionResult writes_everything_once(const Schedule& schedule, int32_t rows);

/// The tasks hold each (item, query head) once, with the right KV head, and fit the widest tile.
testing::AssertionResult enumerates_tasks_once(const Schedule& schedule, const Heads& heads,
                                               const MachineModel& machine);

}  // namespace cascadekv::test
