// Predicts when workers that take the most costly task first will finish.
#pragma once

#include <vector>

#include "contract/common.h"

namespace cascadekv::planner {

struct EqualTasks {
  double cost;
  int64_t count;
};

/// Sorts `tasks`. Takes time in the number of entries and workers, not of tasks.
double predict_makespan(std::vector<EqualTasks>& tasks, int32_t workers);

}  // namespace cascadekv::planner
