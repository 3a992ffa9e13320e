// Turns tiles and their pieces into the schedule: the order of the work items, and where each writes.
#pragma once

#include "plan/splitting.h"

namespace cascadekv::planner {

/// Throws ValueError if the schedule would pass kMaxCount tasks or partial states.
Schedule make_schedule(Tiling tiling, const std::vector<Piece>& pieces, const Requests& requests,
                       const Costs& costs);

}  // namespace cascadekv::planner
