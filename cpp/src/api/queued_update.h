// An update whose table is still on the device. It is planned when the stream has written that table.
#pragma once

#include <atomic>
#include <vector>

#include "api/call.h"
#include "plan/planner.h"

namespace cascadekv {

BlockTableView checked_block_table(Call& call, const Tensor& block_table, const Tensor& lengths);

/// The plan and the thread that plans share it, and either may be the last to hold it.
class QueuedUpdate {
 public:
  /// All that is known when the update is queued.
  struct Terms {
    PlanOptions options;
    Heads heads;
    MachineModel machine;
    ScheduleSize room;
    int32_t page_size;
    int64_t pool_pages;  ///< Page ids must be below it.
    std::vector<int32_t> q_lens;
  };

  QueuedUpdate(Terms terms, DeferredError& error) : terms_(std::move(terms)), error_(error) {}

  /// `table` is in host memory. If it is bad, the schedule is empty and the error is deferred.
  Schedule plan(const BlockTableView& table);

  [[nodiscard]] const Terms& terms() const { return terms_; }
  [[nodiscard]] bool has_failed() const { return has_failed_; }
  // These two only after `plan`.
  [[nodiscard]] const Description& description() const { return planned_.description; }
  [[nodiscard]] int32_t highest_page() const { return planned_.demands.highest_page; }

 private:
  [[nodiscard]] planner::Planned make_plan(const BlockTableView& table) const;

  Terms terms_;
  DeferredError& error_;
  planner::Planned planned_;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace cascadekv
