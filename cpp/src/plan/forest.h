// The prefix forest: a request's keys are the nodes from a root to its leaf, end to end.
#pragma once

#include <span>
#include <vector>

#include "cascadekv/kv.h"
#include "plan/page_trie.h"
#include "plan/requests.h"

namespace cascadekv::planner {

struct Node {
  int32_t parent = kNone;
  Interval keys{};     ///< Positions. No member is shorter than keys.end.
  Interval members{};  ///< Into Forest::members.
  int32_t queries = 0;
  int32_t first_key = 0;  ///< The earliest position that any member sees.
  /// The page list, whose slot 0 is position `origin`. It is live from first_key to keys.end.
  const int32_t* pages = nullptr;
  int32_t origin = 0;
  int32_t source = 0;  ///< A request that has those pages, to name in errors.

  /// The positions from `begin` to the node's end that some member sees.
  [[nodiscard]] Interval seen_from(int32_t begin) const { return {std::max(begin, first_key), keys.end}; }
};

struct Forest {
  std::vector<Node> nodes;       ///< Parents before their children.
  std::vector<int32_t> members;  ///< Requests, in an order that makes each node's consecutive.
};

/// One node for each request.
Forest flat_forest(const PageTable& table, const Requests& requests);

/// Every shared prefix. Each request ends in a leaf of its own, which may be empty, and a node's page list
/// also covers its ancestors.
Forest find_forest(const PageTable& table, const Requests& requests);

/// The levels as given. A node whose users differ above it, or any node unless `share`, is repeated.
Forest level_forest(std::span<const Level> levels, const Requests& requests, bool share);

}  // namespace cascadekv::planner
