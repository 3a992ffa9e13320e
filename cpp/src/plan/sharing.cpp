#include "plan/sharing.h"

namespace cascadekv::planner {
namespace {

/// Walks from the roots down. `should_fold(index, keys)` is called for each shared node with visible keys.
template <typename ShouldFold>
std::vector<Segment> select_segments(const Forest& forest, double reread_cost, ShouldFold should_fold) {
  std::vector<Segment> segments;
  segments.reserve(forest.nodes.size());
  std::vector<Segment> folded(forest.nodes.size());  // What its children inherit; empty if it is kept.
  for (int32_t index = 0; index < std::ssize(forest.nodes); ++index) {
    const Node& node = forest.nodes[index];
    Segment segment{index, node.seen_from(node.keys.begin), 0};
    segment.fetched = segment.keys.size();
    if (node.parent != kNone && !folded[node.parent].keys.empty()) {
      const Segment& above = folded[node.parent];
      segment.keys = node.seen_from(above.keys.begin);
      // The children divide the first read between them by their queries. The rest are re-reads.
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

/// Sums over the children that see a node: what they would pay if it were folded into them.
struct Children {
  double per_key = 0;       // For reading each of its keys themselves.
  double new_segments = 0;  // For the segments that those without keys of their own would then need.
  int32_t largest = kNone;  // The one with the most queries.
};

std::vector<Children> sum_children(const Forest& forest, const Costs& costs) {
  std::vector<Children> sums(forest.nodes.size());
  for (int32_t index = 0; index < std::ssize(forest.nodes); ++index) {
    const Node& child = forest.nodes[index];
    if (child.parent == kNone || child.first_key >= forest.nodes[child.parent].keys.end) continue;
    Children& sum = sums[child.parent];
    sum.per_key += costs.per_key(child.queries);
    if (child.keys.empty()) sum.new_segments += costs.per_segment(child.queries);
    if (sum.largest == kNone || child.queries > forest.nodes[sum.largest].queries) sum.largest = index;
  }
  return sums;
}

}  // namespace

std::vector<Segment> keep_all(const Forest& forest) {
  return select_segments(forest, 0, [](int32_t, Interval) { return false; });
}

std::vector<Segment> fold_all(const Forest& forest, const Costs& costs) {
  return select_segments(forest, costs.machine().reread_cost, [](int32_t, Interval) { return true; });
}

std::vector<Segment> fold_where_cheaper(const Forest& forest, const Costs& costs) {
  const std::vector<Children> sums = sum_children(forest, costs);
  // Along a chain that a few requests leave at each node, every single fold looks cheap. So the largest child
  // inherits the cost of the folds above it, and a node is kept once that total would pay for a segment.
  std::vector<double> spent(forest.nodes.size(), 0.0);
  return select_segments(forest, costs.machine().reread_cost, [&](int32_t index, Interval keys) {
    const Node& node = forest.nodes[index];
    const Children& children = sums[index];
    const double fold_cost =
        (children.per_key - costs.per_key(node.queries)) * keys.size() + children.new_segments;
    if (spent[index] + fold_cost >= costs.per_segment(node.queries)) return false;
    spent[children.largest] = spent[index] + std::max(0.0, fold_cost);
    return true;
  });
}

}  // namespace cascadekv::planner
