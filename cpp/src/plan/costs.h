// A machine model applied to one head shape. Times are nanoseconds of one worker, over all heads.
#pragma once

#include "contract/machine_model.h"
#include "contract/schedule.h"

namespace cascadekv::planner {

class Costs {
 public:
  Costs(const MachineModel& machine, const Heads& heads)
      : machine_(machine), heads_(heads), slicing_(heads, machine.widest_tile()) {}

  [[nodiscard]] const MachineModel& machine() const { return machine_; }
  [[nodiscard]] const HeadSlicing& slicing() const { return slicing_; }
  [[nodiscard]] int32_t queries_per_tile() const { return machine_.widest_tile() / slicing_.width; }
  [[nodiscard]] const TileClass& tile_for(int32_t queries) const {
    return machine_.tile_for(queries * slicing_.width);
  }

  /// For `queries` stacked into as many tiles as they need.
  [[nodiscard]] double per_key(int32_t queries) const { return over_tiles(queries, &TileClass::per_key); }
  [[nodiscard]] double per_pass(int32_t queries) const { return over_tiles(queries, &TileClass::per_task); }

  /// Fetching one token from memory, while every other worker does the same.
  [[nodiscard]] double per_fetch() const {
    return static_cast<double>(heads_.bytes_per_key()) * heads_.kv_heads * machine_.workers /
           machine_.bytes_per_ns;
  }

  /// Writing one query's partial state and merging it.
  [[nodiscard]] double per_partial() const {
    return 4.0 * (heads_.v_dim + 1) * heads_.q_heads * machine_.workers / machine_.partial_bytes_per_ns;
  }

 private:
  [[nodiscard]] double over_tiles(int32_t queries, double TileClass::* cost) const {
    const int32_t full = queries / queries_per_tile();
    const int32_t rest = queries % queries_per_tile();
    return slicing_.count *
           (full * tile_for(queries_per_tile()).*cost + (rest == 0 ? 0 : tile_for(rest).*cost));
  }

  const MachineModel& machine_;
  Heads heads_;
  HeadSlicing slicing_;
};

}  // namespace cascadekv::planner
