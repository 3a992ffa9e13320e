// What every schedule must satisfy, whatever the planner chose.
#pragma once

#include <gtest/gtest.h>

#include "plan/planner.h"
#include "support/scenario.h"

namespace cascadekv::test {

/// Each row meets each key that it sees exactly once, at the right slot, and no other key.
testing::AssertionResult covers_visible_keys(const Schedule& schedule, const Scenario& scenario);

/// Items stay before the end of each of their requests, and on slots that some query sees.
testing::AssertionResult reads_only_live_slots(const planner::Planned& planned, const Scenario& scenario);

/// Each output row and partial state has one writer, and each partial state is merged into its own row.
testing::AssertionResult writes_everything_once(const Schedule& schedule, int32_t rows);

/// The tasks hold each (item, query head) once, with the right KV head, and fit the widest tile.
testing::AssertionResult enumerates_tasks_once(const Schedule& schedule, const Heads& heads,
                                               const MachineModel& machine);

}  // namespace cascadekv::test
