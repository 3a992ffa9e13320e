#include "plan/token_tree.h"

#include <numeric>

#include "cascadekv/errors.h"
#include "contract/text.h"
#include "plan/candidates.h"
#include "plan/ragged.h"

namespace cascadekv::planner {

TokenTree::TokenTree(std::span<const int32_t> lengths, std::span<const int32_t> parents) {
  if (parents.size() != lengths.size()) {
    throw ValueError(
        text("parents has ", parents.size(), " entries, expected ", lengths.size(), " like lengths"));
  }
  std::vector<int32_t> branch_of(lengths.size());  // An empty node stands for its parent.
  for (int32_t node = 0; node < std::ssize(lengths); ++node) {
    const int32_t length = lengths[node];
    if (length < 0) throw ValueError(text("lengths[", node, "] is ", length, ", expected >= 0"));
    if (length > kMaxCount - tokens_) {
      throw ValueError(text("lengths add up to more than the limit of ", kMaxCount, " tokens"));
    }
    if (parents[node] < kNone || parents[node] >= node) {
      throw ValueError(
          text("parents[", node, "] is ", parents[node], ", expected an earlier node, or -1 for a root"));
    }
    const int32_t parent = parents[node] == kNone ? kNone : branch_of[parents[node]];
    branch_of[node] = length == 0 ? parent : static_cast<int32_t>(branches_.size());
    if (length == 0) continue;
    const Branch above = parent == kNone ? Branch{} : branches_[parent];
    branches_.push_back(
        {parent, tokens_, {above.positions.end, above.positions.end + length}, above.depth + 1});
    tokens_ += length;
  }
}

std::vector<int32_t> TokenTree::positions() const {
  std::vector<int32_t> positions(tokens_);
  for (const Branch& branch : branches_) {
    const auto first = positions.begin() + branch.first_row;
    std::iota(first, first + branch.positions.size(), branch.positions.begin);
  }
  return positions;
}

template <typename Size>
std::vector<Interval> TokenTree::subtrees(Size size) const {
  std::vector<int32_t> totals(branches_.size(), 0);
  for (auto index = std::ssize(branches_) - 1; index >= 0; --index) {
    totals[index] += size(branches_[index]);
    if (branches_[index].parent != kNone) totals[branches_[index].parent] += totals[index];
  }
  std::vector<Interval> ranges(branches_.size());  // Each ends where its next child will begin.
  Interval roots;
  for (size_t index = 0; index < branches_.size(); ++index) {
    const Branch& branch = branches_[index];
    Interval& above = branch.parent == kNone ? roots : ranges[branch.parent];
    ranges[index] = {above.end, above.end + size(branch)};
    above.end += totals[index];
  }
  return ranges;
}

std::vector<TreeToken> TokenTree::depth_first_tokens() const {
  const std::vector<Interval> ranges = subtrees([](const Branch& branch) { return branch.positions.size(); });
  std::vector<TreeToken> tokens(tokens_);
  for (size_t index = 0; index < branches_.size(); ++index) {
    const auto& [parent, first_row, positions, depth] = branches_[index];
    int32_t previous =
        parent == kNone ? kNone : ranges[parent].begin + branches_[parent].positions.size() - 1;
    for (int32_t offset = 0; offset < positions.size(); ++offset) {
      const int32_t own = ranges[index].begin + offset;
      tokens[own] = {first_row + offset, positions.begin + offset, ranges[index].end, previous};
      previous = own;
    }
  }
  return tokens;
}

Planned TokenTree::plan(std::optional<int64_t> window, const Heads& heads,
                        const MachineModel& machine) const {
  const PlanOptions options{.causal = true, .window = window};
  Planned planned = prefers_branches(window.value_or(kMaxCount), Costs(machine, heads))
                        ? plan_by_branches(options, heads, machine)
                        : plan_by_sequences(options, heads, machine);
  planned.demands.unpaged_tokens = tokens_;
  return planned;
}

bool TokenTree::prefers_branches(int64_t window, const Costs& costs) const {
  constexpr double kTimePerEntry = 0.1;  // Of listing a sequence on the host, spread over a model's layers.
  double states = 0;
  double partials = 0;
  double visible_pairs = 0;
  double entries = 0;
  for (const auto& [parent, first_row, positions, depth] : branches_) {
    const double count = positions.size();
    states += count * depth;
    partials += depth > 1 ? count * depth : 0;
    visible_pairs += count * std::min(positions.begin + count / 2, static_cast<double>(window));
    entries += positions.end;
  }
  const MachineModel& machine = costs.machine();
  const double time = visible_pairs * costs.per_key(costs.queries_per_tile()) / costs.queries_per_tile();
  const double time_of_table = machine.token_page_slowdown * time + kTimePerEntry * entries * machine.workers;
  return states <= kMaxStatesPerRow * tokens_ && partials * costs.per_partial() <= time_of_table;
}

/// Each branch is a request, and a node of the forest whose keys are one range of rows. That reads fastest,
/// but costs a token a partial state for each branch that it sees.
Planned TokenTree::plan_by_branches(const PlanOptions& options, const Heads& heads,
                                    const MachineModel& machine) const {
  const size_t count = branches_.size();
  std::vector<int32_t> indptr(count + 1);
  std::iota(indptr.begin(), indptr.end(), 0);
  const std::vector<int32_t> page_zero(count, 0);
  std::vector<int32_t> lengths;
  std::vector<int32_t> q_lens;
  for (const Branch& branch : branches_) {
    lengths.push_back(branch.positions.end);
    q_lens.push_back(branch.positions.size());
  }
  Forest forest{.requests =
                    read_requests({PageTable{indptr, page_zero, lengths, kWholeArray}, q_lens}, options)};
  forest.members.resize(count);
  const std::vector<Interval> members = subtrees([](const Branch& /*branch*/) { return 1; });
  for (int32_t index = 0; index < std::ssize(branches_); ++index) {
    const Branch& branch = branches_[index];
    forest.members[members[index].begin] = index;
    // No descendant's window begins before that of the branch's own first token.
    forest.nodes.push_back({.parent = branch.parent,
                            .keys = branch.positions,
                            .members = members[index],
                            .queries = branch.positions.size(),
                            .first_key = forest.requests.list[index].first_key,
                            .pages = page_zero.data(),
                            .origin = branch.positions.begin - branch.first_row,
                            .source = index});
  }
  for (auto node = forest.nodes.rbegin(); node != forest.nodes.rend(); ++node) {
    if (node->parent != kNone) forest.nodes[node->parent].queries += node->queries;
  }
  return schedule_forest(forest, options.share, std::nullopt, heads, machine);
}

/// A page table of single tokens, with a request for each run of branches that follow one another in the
/// rows. The planner then bounds the partial states by folding branches together.
Planned TokenTree::plan_by_sequences(const PlanOptions& options, const Heads& heads,
                                     const MachineModel& machine) const {
  std::vector<int32_t> indptr{0};
  std::vector<int32_t> rows;
  std::vector<int32_t> lengths;
  std::vector<int32_t> q_lens;
  std::vector<int32_t> request_of(branches_.size());
  for (int32_t index = 0; index < std::ssize(branches_); ++index) {
    const auto& [parent, first_row, positions, depth] = branches_[index];
    if (positions.end > kMaxCount - std::ssize(rows)) {
      throw ValueError(text("the tree's sequences add up to more than the limit of ", kMaxCount, " tokens"));
    }
    if (parent == kNone || parent != index - 1) {
      const int32_t first_entry = parent == kNone ? 0 : indptr[request_of[parent]];
      rows.resize(rows.size() + positions.begin);
      std::copy_n(rows.begin() + first_entry, positions.begin, rows.end() - positions.begin);
      indptr.emplace_back();
      lengths.emplace_back();
      q_lens.emplace_back();
    }
    rows.resize(rows.size() + positions.size());
    std::iota(rows.end() - positions.size(), rows.end(), first_row);
    request_of[index] = static_cast<int32_t>(lengths.size()) - 1;
    indptr.back() = static_cast<int32_t>(rows.size());
    lengths.back() = positions.end;
    q_lens.back() += positions.size();
  }
  return make_plan({PageTable{indptr, rows, lengths, 1}, q_lens}, options, heads, machine);
}

}  // namespace cascadekv::planner
