// A schedule on a device: what a Plan and a KVCache hold, and what the one-shot calls make and drop.
#pragma once

#include <limits>
#include <optional>

#include "api/cache_view.h"
#include "api/call.h"
#include "api/queued_update.h"
#include "plan/token_tree.h"

namespace cascadekv {

class LoadedPlan {
 public:
  LoadedPlan(const Call& call, const Heads& heads, const PlanOptions& options);

  [[nodiscard]] const Heads& heads() const { return heads_; }
  [[nodiscard]] Description description() const;
  [[nodiscard]] int64_t run_bytes() const {
    return bytes_for(queued_ ? reserved_slots_ : description_.partial_states);
  }

  void load(const Call& call, const Batch& batch, Stream stream);
  void load(const Call& call, const planner::TokenTree& tree, Stream stream);
  void queue_load(const Call& call, const BlockTableView& table,
                  std::optional<std::span<const int32_t>> q_lens, Stream stream);
  /// `rows` is how many q has.
  KernelChoice run(AttendArguments arguments, int64_t rows, Stream stream, Allocator* allocator);
  /// Checks the arguments against the schedule, and runs it.
  KernelChoice run_paged(Call& call, const Tensor& q, const Tensor& k_pages, const Tensor& v_pages,
                         const Output& output, const RunOptions& options, Stream stream);

 private:
  static constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

  /// A replay never passes through `run`, so with a capacity `load` checks a batch against these.
  struct ArraysInUse {
    int64_t last_pages = kUnlimited;      ///< Unpaged keys count as pages of one token.
    int64_t captured_pages = kUnlimited;  ///< The least of all captures.
    int64_t captured_rows = kUnlimited;

    [[nodiscard]] int64_t pages() const { return std::min(last_pages, captured_pages); }
  };

  [[nodiscard]] int64_t bytes_for(int64_t partial_states) const;
  template <typename MakePlan>
  void load_from(const Call& call, Stream stream, MakePlan make_plan);
  void check_against_arrays(const Call& call, const planner::Demands& demands) const;
  void check_pool(const Call& call, int64_t pages) const;
  [[nodiscard]] Axis rows_of(const Call& call, const Tensor& q) const;

  Heads heads_;
  PlanOptions options_;
  Backend& backend_;
  std::unique_ptr<Executor> executor_;
  std::optional<ScheduleSize> room_;
  int32_t reserved_slots_ = 0;  // The partial states that a captured run has room for.
  planner::Demands demands_;
  Description description_;
  ArraysInUse arrays_;
  std::shared_ptr<QueuedUpdate>
      queued_;  // If the last update was one, it has the description and the page ids.
};

/// The axes of the K and V that a plan runs on, of any sizes. Refuses a layout that is for dense attention.
CacheShape pool_shape(const Call& call, Layout layout, bool is_unpaged);

}  // namespace cascadekv
