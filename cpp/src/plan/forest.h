// The prefix forest: a request's keys are the nodes from a root to its leaf, end to end. It depends on the
// batch alone, so one forest serves any head shape and any machine.
#pragma once

#include <span>
#include <vector>

#include "cascadekv/kv.h"
#include "plan/page_trie.h"
#include "plan/requests.h"

namespace cascadekv::planner {

/// A range of keys, and its members: the requests whose paths go through it. Under a sliding window, a member
/// may see only the end of the range, or none of it.
struct Node {
  int32_t parent = kNone;
  Interval keys{};        ///< Positions. No member is shorter than keys.end.
  Interval members{};     ///< Into Forest::members.
  int32_t queries = 0;    ///< Of all members.
  int32_t first_key = 0;  ///< The earliest position that any member sees.
  /// The page list, whose slot 0 is position `origin`. It is valid from first_key to keys.end.
  const int32_t* pages = nullptr;
  int32_t origin = 0;
  int32_t source = 0;  ///< A request that has those pages, to name in errors.

  /// The positions from `begin` to the node's end that some member sees.
  [[nodiscard]] Interval seen_from(int32_t begin) const { return {std::max(begin, first_key), keys.end}; }
};

struct Forest {
  Requests requests;
  std::vector<Node> nodes{};       ///< Parents before their children.
  std::vector<int32_t> members{};  ///< Requests, in an order that makes each node's consecutive.
  /// Whether it was found in a page table, and not given as levels. Then the nodes are in depth-first order,
  /// each request ends in a leaf of its own, which may be empty, and a node's page list covers its ancestors.
  bool is_from_table = false;

  [[nodiscard]] std::span<const int32_t> members_of(const Node& node) const {
    return std::span(members).subspan(node.members.begin, node.members.size());
  }
};

/// Every shared prefix of a page table, or explicit levels as given. With Share::off, each node has one
/// member. The nodes point into the batch's page lists, which must outlive them.
/// Throws ValueError for a bad batch.
Forest make_forest(const Batch& batch, const PlanOptions& options);

struct DividedForest {
  Forest forest;
  std::vector<int32_t> originals;  ///< For each node, the node of the undivided forest at which it ends.
};

/// Puts neighbouring requests into groups of about `group_queries` queries, and gives each group its own copy
/// of the trees above it. A chain of nodes with the same members becomes one node.
/// Needs a forest from a table.
DividedForest divide_forest(const Forest& forest, int32_t group_queries);

/// Makes each request with `fewest_queries` or more a tree of its own. Needs a forest from a table.
DividedForest set_apart(const Forest& forest, int32_t fewest_queries);

}  // namespace cascadekv::planner
