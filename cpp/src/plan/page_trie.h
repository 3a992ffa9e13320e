// Finds the runs of pages that requests have in common.
#pragma once

#include <vector>

#include "cascadekv/kv.h"
#include "plan/requests.h"

namespace cascadekv::planner {

inline constexpr int32_t kNone = -1;

/// Positions `pages` of a page list. They are live entries of request `owner`.
struct PageRun {
  int32_t parent;
  Interval pages;
  int32_t owner;
};

struct PageTrie {
  std::vector<PageRun> runs;  ///< In no particular order.
  std::vector<int32_t>
      last_runs;  ///< For each request, the run that ends with its last page, or kNone if idle.
};

/// A compressed trie of the live entries. A request whose window starts late joins the run that holds its
/// first live page, so it may lie under runs that it does not see.
PageTrie build_page_trie(const PageTable& table, const Requests& requests);

}  // namespace cascadekv::planner
