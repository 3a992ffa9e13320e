// Finds the runs of pages that requests have in common.
// A request's live pages are those that its queries see.
#pragma once

#include <vector>

#include "cascadekv/kv.h"
#include "plan/requests.h"

namespace cascadekv::planner {

inline constexpr int32_t kNone = -1;

/// A node of the trie: entries `pages` of the page list of request `owner`, for which they are all live.
struct PageRun {
  int32_t parent;
  Interval pages;
  int32_t owner;
};

struct PageTrie {
  std::vector<PageRun> runs;  ///< In no particular order.
  /// For each request, the run that ends with its last page, or kNone if it is idle.
  std::vector<int32_t> last_runs;
};

/// A radix tree of the live pages. From its first live page on, a request's pages are those of the runs on
/// its path. Under a sliding window, that path may begin with other requests' pages that it does not list.
PageTrie build_page_trie(const PageTable& table, const Requests& requests);

}  // namespace cascadekv::planner
