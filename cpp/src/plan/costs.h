// A machine model applied to one head shape. Times are nanoseconds of one worker, summed over all heads.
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

  /// See MachineModel. A batch-invariant row must take the same kernel in any tile.
  [[nodiscard]] bool is_short(int32_t queries, int32_t keys) const {
    return queries * slicing_.width <= machine_.short_item_rows && keys <= machine_.short_item_keys &&
           slicing_.count > 1 && !heads_.is_invariant;
  }

  /// The most kernel steps in one work item: the machine's limit on keys, in whole steps.
  [[nodiscard]] int32_t max_item_steps() const {
    return std::max(1, machine_.max_item_keys / machine_.key_step);
  }

  /// The partial states that are written when every worker gets `pieces_per_worker` tasks of full tiles.
  [[nodiscard]] double states_to_fill_device(int64_t rows) const {
    const double tasks = static_cast<double>(machine_.pieces_per_worker) * machine_.workers;
    const int32_t tasks_per_item = machine_.tiles.front().spans_heads ? 1 : slicing_.count;
    return tasks * static_cast<double>(std::min<int64_t>(queries_per_tile(), rows)) / tasks_per_item;
  }

  /// Computing one key for `queries`, stacked into as many tiles as they need.
  [[nodiscard]] double per_key(int32_t queries) const { return over_tiles(queries, &TileClass::per_key); }

  /// What one more segment costs `queries`, however few its keys: its tasks, and a partial state for each.
  [[nodiscard]] double per_segment(int32_t queries) const {
    return over_tiles(queries, &TileClass::per_task) + per_partial() * queries;
  }

  /// Fetching one token's K and V from memory, while every other worker does the same.
  [[nodiscard]] double per_fetch() const {
    return static_cast<double>(heads_.bytes_per_key()) * heads_.kv_heads * machine_.workers /
           machine_.bytes_per_ns;
  }

  /// Writing one query's partial state and merging it. For each head, that is an output vector and its LSE.
  [[nodiscard]] double per_partial() const {
    const double bytes = static_cast<double>(sizeof(float)) * (heads_.v_dim + 1) * heads_.q_heads;
    return partial_penalty_ * bytes * machine_.workers / machine_.partial_bytes_per_ns;
  }

  /// Multiplies the cost of a partial state, so that choices made with these costs need fewer.
  void penalize_partials(double factor) { partial_penalty_ *= factor; }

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
  double partial_penalty_ = 1;
};

}  // namespace cascadekv::planner
