#include "plan/page_trie.h"

#include <cstring>

#include "plan/pair_map.h"

namespace cascadekv::planner {
namespace {

/// The first position in `range` at which two page lists differ, or its end.
int32_t first_difference(const int32_t* a, const int32_t* b, Interval range) {
  constexpr int32_t kChunk = 64;  // Entries for each call of memcmp.
  int32_t at = range.begin;
  while (at + kChunk <= range.end && std::memcmp(a + at, b + at, kChunk * sizeof(int32_t)) == 0) at += kChunk;
  while (at < range.end && a[at] == b[at]) ++at;
  return at;
}

class TrieBuilder {
 public:
  TrieBuilder(const PageTable& table, const Requests& requests) : table_(table), requests_(requests) {}

  PageTrie build() {
    std::vector<int32_t> order;
    for (int32_t request = 0; request < std::ssize(requests_.list); ++request) {
      if (requests_.list[request].is_idle()) continue;
      order.push_back(request);
      const int32_t first = live_pages(request).begin;
      start_runs_.find_or_add(first, pages_of(request)[first]);
      last_start_ = std::max(last_start_, first);
    }
    // A request joins a run that is already there, so those whose windows start earliest go first.
    if (last_start_ > 0) {
      std::ranges::stable_sort(order, {}, [&](int32_t request) { return requests_.list[request].first_key; });
    }
    std::vector<int32_t> last_runs(requests_.list.size(), kNone);
    runs_.reserve(2 * order.size());
    for (const int32_t request : order) last_runs[request] = insert(request);
    return {std::move(runs_), std::move(last_runs)};
  }

 private:
  [[nodiscard]] const int32_t* pages_of(int32_t request) const {
    return table_.indices.data() + table_.indptr[request];
  }

  [[nodiscard]] Interval live_pages(int32_t index) const {
    const Request& request = requests_.list[index];
    return {request.first_key / requests_.page_size, ceil_div(request.length, requests_.page_size)};
  }

  /// Follows the request's pages down the trie, and adds a run for the rest. Returns its last run.
  int32_t insert(int32_t request) {
    const int32_t* pages = pages_of(request);
    Interval rest = live_pages(request);
    int32_t parent = kNone;
    int32_t run = start_run(rest.begin, pages[rest.begin]);
    while (run != kNone) {
      rest.begin = first_difference(pages, pages_of(runs_[run].owner), rest.within(runs_[run].pages));
      parent = rest.begin < runs_[run].pages.end ? split(run, rest.begin) : run;
      if (rest.empty()) return parent;
      run = children_.find_or_add(parent, pages[rest.begin]);
    }
    run = add({parent, rest, request});
    for (int32_t at = rest.begin; at < rest.end && at <= last_start_; ++at) {
      int32_t* start = start_runs_.find(at, pages[at]);
      if (start != nullptr && *start == kNone) *start = run;
    }
    return run;
  }

  /// The run that holds `page` at `position`, or kNone. If the recorded run was split, it may be an ancestor.
  int32_t start_run(int32_t position, int32_t page) {
    int32_t& run = *start_runs_.find(position, page);
    while (run != kNone && runs_[run].pages.begin > position) run = runs_[run].parent;
    return run;
  }

  /// Returns the new upper part. The lower part keeps its index, so its children need no change.
  int32_t split(int32_t lower, int32_t position) {
    const PageRun whole = runs_[lower];
    const int32_t upper = add({whole.parent, {whole.pages.begin, position}, whole.owner});
    runs_[lower] = {upper, {position, whole.pages.end}, whole.owner};
    link(lower);
    return upper;
  }

  int32_t add(const PageRun& run) {
    runs_.push_back(run);
    const auto index = static_cast<int32_t>(runs_.size() - 1);
    link(index);
    return index;
  }

  void link(int32_t index) {
    const PageRun& run = runs_[index];
    if (run.parent != kNone) children_.find_or_add(run.parent, pages_of(run.owner)[run.pages.begin]) = index;
  }

  const PageTable& table_;
  const Requests& requests_;
  std::vector<PageRun> runs_;
  // (parent, first page) -> run. A request adds one run, and may split another.
  PairMap children_{2 * requests_.list.size()};
  // The (position, page) at which some request starts -> the first run that was added with it.
  PairMap start_runs_{requests_.list.size()};
  int32_t last_start_ = 0;  // The highest position in start_runs_.
};

}  // namespace

PageTrie build_page_trie(const PageTable& table, const Requests& requests) {
  return TrieBuilder(table, requests).build();
}

}  // namespace cascadekv::planner
