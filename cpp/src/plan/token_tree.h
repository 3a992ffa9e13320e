// A tree of unpaged tokens that are all both queries and keys, and the plans of its two passes.
#pragma once

#include "contract/backward.h"
#include "plan/costs.h"
#include "plan/planner.h"

namespace cascadekv::planner {

class TokenTree {
 public:
  /// Throws ValueError.
  TokenTree(std::span<const int32_t> lengths, std::span<const int32_t> parents);

  [[nodiscard]] int32_t tokens() const { return tokens_; }
  /// By row.
  [[nodiscard]] std::vector<int32_t> positions() const;
  /// The plan of the backward pass, for any heads and window.
  [[nodiscard]] std::vector<TreeToken> depth_first_tokens() const;
  /// The plan of the forward pass. Throws ValueError.
  [[nodiscard]] Planned plan(std::optional<int64_t> window, const Heads& heads,
                             const MachineModel& machine) const;

 private:
  /// A node that has tokens.
  struct Branch {
    int32_t parent;  // The nearest ancestor that has tokens, or kNone.
    int32_t first_row;
    Interval positions;
    int32_t depth;  // 1 for a root.
  };

  /// For each branch, its subtree's range in depth-first order, where a branch counts as size(branch).
  template <typename Size>
  [[nodiscard]] std::vector<Interval> subtrees(Size size) const;
  [[nodiscard]] bool prefers_branches(int64_t window, const Costs& costs) const;
  [[nodiscard]] Planned plan_by_branches(const PlanOptions& options, const Heads& heads,
                                         const MachineModel& machine) const;
  [[nodiscard]] Planned plan_by_sequences(const PlanOptions& options, const Heads& heads,
                                          const MachineModel& machine) const;

  std::vector<Branch> branches_;
  int32_t tokens_ = 0;
};

}  // namespace cascadekv::planner
