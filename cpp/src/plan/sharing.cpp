#include "plan/sharing.h"

namespace cascadekv::planner {
namespace {

/// Walks from the roots down. `should_fold(index, keys)` is asked for each node with visible keys.
template <typename ShouldFold>
std::vector<Segment> select_segments(const Forest& forest, double reread_cost, ShouldFold should_fold) {
  std::vector<Segment> segments;
  segments.reserve(forest.nodes.size());
  std::vector<Segment> folded(forest.nodes.size());  // What each node hands down; no keys if it is kept.
  for (int32_t index = 0; index < std::ssize(forest.nodes); ++index) {
    const Node& node = forest.nodes[index];
    Segment segment{index, node.seen_from(node.keys.begin), 0};
    segment.fetched = segment.keys.size();
    if (node.parent != kNone && !folded[node.parent].keys.empty()) {
      const Segment& above = folded[node.parent];
      segment.keys = node.seen_from(above.keys.begin);
      const double share = static_cast<double>(node.queries) / forest.nodes[node.parent].queries;
      segment.fetched += above.fetched * (share + reread_cost * (1 - share));
    }
    if (segment.keys.empty()) continue;
    if (node.members.size() > 1 && should_fold(index, segment.keys)) {
      folded[index] = segment;
    } else {
      segments.push_back(segment);
    }
  }
  return segments;
}

/// What the children of one node add up to.
struct Family {
  double per_key = 0;     // Of each child reading the node for itself.
  double new_passes = 0;  // Of children that have no keys of their own, and so no pass yet.
  int32_t largest = kNone;
};

}  // namespace

std::vector<Segment> keep_all(const Forest& forest) {
  return select_segments(forest, 0, [](int32_t, Interval) { return false; });
}

std::vector<Segment> fold_all(const Forest& forest, const Costs& costs) {
  return select_segments(forest, costs.machine().reread_cost, [](int32_t, Interval) { return true; });
}

std::vector<Segment> fold_where_cheaper(const Forest& forest, const Costs& costs) {
  const auto pass_cost = [&](const Node& node) {
    return costs.per_pass(node.queries) + costs.per_partial() * node.queries;
  };
  std::vector<Family> families(forest.nodes.size());
  for (int32_t index = 0; index < std::ssize(forest.nodes); ++index) {
    const Node& child = forest.nodes[index];
    if (child.parent == kNone || child.first_key >= forest.nodes[child.parent].keys.end) continue;
    Family& family = families[child.parent];
    family.per_key += costs.per_key(child.queries);
    if (child.keys.empty()) family.new_passes += pass_cost(child);
    if (family.largest == kNone || child.queries > forest.nodes[family.largest].queries)
      family.largest = index;
  }

  // Down a chain that sheds a few requests at each node, every single fold looks cheap. So the largest
  // child inherits what folding has cost so far, and a pass is made once that would have paid for it.
  std::vector<double> spent(forest.nodes.size(), 0.0);
  return select_segments(forest, costs.machine().reread_cost, [&](int32_t index, Interval keys) {
    const Node& node = forest.nodes[index];
    const Family& family = families[index];
    const double rereading = (family.per_key - costs.per_key(node.queries)) * keys.size() + family.new_passes;
    if (spent[index] + rereading >= pass_cost(node)) return false;
    spent[family.largest] = spent[index] + std::max(0.0, rereading);
    return true;
  });
}

}  // namespace cascadekv::planner
