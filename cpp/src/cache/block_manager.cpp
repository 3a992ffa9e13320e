#include "cache/block_manager.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::cache {

void BlockManager::add_free(PageId page) noexcept {
  free_.push_back(page);
  std::ranges::push_heap(free_, std::greater{});
}

/// A cached page that gets a reference holds its parent again.
void BlockManager::acquire(PageId page) noexcept {
  for (; page != kNoPage && pages_[page].references++ == 0; page = pages_[page].parent) {
    index_.mark_held(page);
    ++used_;
  }
}

/// A child goes idle before its parent, so eviction never leaves a cached page without its prefix.
void BlockManager::release(PageId page) noexcept {
  for (; page != kNoPage && --pages_[page].references == 0; page = pages_[page].parent) {
    index_.contains(page) ? index_.mark_idle(page) : add_free(page);
    --used_;
  }
}

void BlockManager::repoint(PageId& reference, PageId page) noexcept {
  acquire(page);
  release(std::exchange(reference, page));
}

/// The new page takes over the chain's reference to its parent.
void BlockManager::append(Chain& chain, PageId page) noexcept {
  pages_[page] = {std::exchange(chain.last, page), 1};
  ++used_;
}

Chain BlockManager::fork(const Chain& chain) noexcept {
  acquire(chain.last);
  listed_ += pages_in(chain.length);
  return chain;
}

PageId BlockManager::page_at(const Chain& chain, int32_t position) const noexcept {
  PageId page = chain.last;
  for (int32_t depth = pages_in(chain.length) - 1; depth > position / page_size_ && page != kNoPage; --depth)
    page = pages_[page].parent;
  return page;
}

bool BlockManager::holds(const Chain& chain, int32_t position) const noexcept {
  return page_at(chain, position) != kNoPage;
}

void BlockManager::truncate(Chain& chain, int32_t length) noexcept {
  repoint(chain.last, length == 0 ? kNoPage : page_at(chain, length - 1));
  listed_ -= pages_in(chain.length) - pages_in(length);
  chain.length = length;
}

void BlockManager::trim(std::span<Chain* const> chains, int32_t window) {
  std::vector<bool> needs_parent(pages_.size());
  std::vector<PageId> first_seen;
  for (const Chain* chain : chains) {
    const int32_t first = std::max(0, chain->length - window + 1) / page_size_;
    PageId page = chain->last;
    for (int32_t depth = pages_in(chain->length) - 1; depth > first && page != kNoPage; --depth) {
      needs_parent[page] = true;
      page = pages_[page].parent;
    }
    if (page != kNoPage) first_seen.push_back(page);
  }
  for (const PageId page : first_seen) {
    if (!needs_parent[page] && !index_.contains(page)) repoint(pages_[page].parent, kNoPage);
  }
}

/// The indices of the chains that would write to a shared page. If all its holders do, the last one keeps it.
std::vector<size_t> BlockManager::copy_on_write(std::span<Chain* const> chains,
                                                std::span<const int32_t> counts) const {
  std::vector<size_t> copying;
  std::unordered_map<PageId, int32_t> leaving;
  for (size_t index = 0; index < chains.size(); ++index) {
    const auto [last, length] = *chains[index];
    if (counts[index] == 0 || length % page_size_ == 0) continue;
    const int32_t holders = pages_[last].references + static_cast<int32_t>(index_.contains(last));
    if (holders > 1 && ++leaving[last] < holders) copying.push_back(index);
  }
  return copying;
}

int64_t BlockManager::demand(std::span<Chain* const> chains, std::span<const int32_t> counts) const {
  int64_t pages = std::ssize(copy_on_write(chains, counts));
  for (size_t index = 0; index < chains.size(); ++index) {
    pages += pages_in(chains[index]->length + counts[index]) - pages_in(chains[index]->length);
  }
  return pages;
}

/// Free pages come first, then ids that were never used, then the least recently used cached pages.
std::vector<PageId> BlockManager::take_pages(int64_t count, int32_t capacity) {
  std::vector<PageId> taken(count);
  const int64_t end =
      std::min<int64_t>(capacity, page_end() + std::max<int64_t>(0, count - std::ssize(free_)));
  if (std::cmp_greater(end, std::min(pages_.capacity(), free_.capacity()))) {
    pages_.reserve(2 * end);
    free_.reserve(2 * end);
  }
  for (PageId& page : taken) {
    if (!free_.empty()) {
      std::ranges::pop_heap(free_, std::greater{});
      page = free_.back();
      free_.pop_back();
    } else if (page_end() < capacity) {
      page = page_end();
      pages_.emplace_back();
    } else {
      page = index_.evict();
    }
  }
  return taken;
}

void BlockManager::extend(std::span<Chain* const> chains, std::span<const int32_t> counts, int32_t capacity,
                          const CopyPages& copy_pages) {
  const std::vector<size_t> copying = copy_on_write(chains, counts);
  std::vector<PageCopy> copies(copying.size());
  const std::vector<PageId> taken = take_pages(demand(chains, counts), capacity);
  for (size_t copy = 0; copy < copies.size(); ++copy)
    copies[copy] = {chains[copying[copy]]->last, taken[copy]};
  try {
    if (!copies.empty()) copy_pages(copies);
  } catch (...) {
    for (const PageId page : taken) add_free(page);
    throw;
  }

  auto next = taken.begin();
  for (const size_t index : copying) {
    Chain& chain = *chains[index];
    repoint(chain.last, pages_[chain.last].parent);
    append(chain, *next++);
  }
  for (size_t index = 0; index < chains.size(); ++index) {
    Chain& chain = *chains[index];
    const int32_t added = pages_in(chain.length + counts[index]) - pages_in(chain.length);
    for (int32_t page = 0; page < added; ++page) append(chain, *next++);
    chain.length += counts[index];
    listed_ += added;
  }
}

void BlockManager::list_pages(std::span<const Chain> chains, PageLists& lists) const {
  constexpr int64_t kMaxEntries = std::numeric_limits<int32_t>::max();
  lists.indptr.assign(1, 0);
  for (const Chain& chain : chains) {
    const int64_t end = int64_t{lists.indptr.back()} + pages_in(chain.length);
    if (end > kMaxEntries)
      throw ValueError(text("the step lists more than the limit of ", kMaxEntries, " pages"));
    lists.indptr.push_back(static_cast<int32_t>(end));
  }
  lists.indices.resize(lists.indptr.back());

  // A walk to the root stops at a page that an earlier list has, and copies the rest from that list.
  std::vector<int32_t> list_with(pages_.size(), -1);
  for (size_t index = 0; index < chains.size(); ++index) {
    PageId* list = lists.indices.data() + lists.indptr[index];
    int32_t unlisted = pages_in(chains[index].length);
    PageId page = chains[index].last;
    for (; unlisted > 0 && page != kNoPage && list_with[page] < 0; page = pages_[page].parent) {
      list[--unlisted] = page;
      list_with[page] = lists.indptr[index];
    }
    if (page == kNoPage) {
      std::fill_n(list, unlisted, kNoPage);
    } else if (unlisted > 0) {
      std::copy_n(lists.indices.data() + list_with[page], unlisted, list);
    }
  }
}

Chain BlockManager::match(std::span<const int32_t> tokens) {
  Chain chain;
  while (std::ssize(tokens) - chain.length >= page_size_) {
    const PageId page = index_.find(chain.last, tokens.subspan(chain.length, page_size_));
    if (page == kNoPage) break;
    chain = {page, chain.length + page_size_};
  }
  return fork(chain);
}

void BlockManager::remember(Chain& chain, std::span<const int32_t> tokens) {
  if (!holds(chain, 0)) return;
  std::vector<PageId> path(pages_in(chain.length));
  PageId below = chain.last;
  for (PageId& page : std::views::reverse(path)) page = std::exchange(below, pages_[below].parent);
  const auto tokens_at = [&](size_t depth) { return tokens.subspan(depth * page_size_, page_size_); };
  const size_t whole_pages = tokens.size() / page_size_;

  size_t depth = 0;
  PageId indexed = kNoPage;
  for (; depth < whole_pages; ++depth) {
    const PageId equal = index_.find(indexed, tokens_at(depth));
    if (equal != path[depth] && index_.contains(path[depth])) {
      throw ValueError(text("the page at token ", depth * page_size_, " is remembered with other tokens"));
    }
    if (equal == kNoPage) break;
    indexed = equal;
  }
  // The indexed prefix replaces the chain's own, which holds the same keys.
  repoint(depth == path.size() ? chain.last : pages_[path[depth]].parent, indexed);
  for (; depth < whole_pages; ++depth)
    index_.insert(path[depth], pages_[path[depth]].parent, tokens_at(depth));
}

void BlockManager::forget() noexcept {
  while (index_.idle_pages() > 0) add_free(index_.evict());
  index_ = {};
}

void BlockManager::compact(std::span<Chain* const> chains, const CopyPages& copy_pages) {
  const int32_t kept = used_ + pages_cached();
  std::vector<PageId> free = free_;
  std::ranges::sort(free);
  std::vector<PageId> new_ids(pages_.size());
  std::iota(new_ids.begin(), new_ids.end(), 0);
  std::vector<PageCopy> moves;
  for (PageId page = kept; page < page_end(); ++page) {
    if (std::ranges::binary_search(free, page)) continue;
    new_ids[page] = free[moves.size()];
    moves.push_back({page, new_ids[page]});
  }
  PrefixIndex index = index_.renumbered(new_ids);
  if (!moves.empty()) copy_pages(moves);

  for (const auto [source, target] : moves) pages_[target] = pages_[source];
  pages_.resize(kept);
  const auto renumber = [&](PageId& page) { page = page == kNoPage ? kNoPage : new_ids[page]; };
  for (Page& page : pages_) renumber(page.parent);
  for (Chain* chain : chains) renumber(chain->last);
  free_.clear();
  index_ = std::move(index);
}

}  // namespace cascadekv::cache
