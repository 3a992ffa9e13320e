// Predicts the makespan of longest-task-first scheduling: the time at which the last worker finishes.
#pragma once

#include <vector>

#include "contract/common.h"

namespace cascadekv::planner {

struct EqualTasks {
  double cost;
  int64_t count;
};

/// Sorts `tasks`. Its own time grows with the number of entries and of workers, but not with their counts.
double predict_makespan(std::vector<EqualTasks>& tasks, int32_t workers);

}  // namespace cascadekv::planner
