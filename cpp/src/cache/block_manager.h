// The books of a paged cache: which pages hold which sequences. It knows no array.
//
// Pages form a tree, in which a page's parent holds the tokens just before its own. A sequence is therefore
// only its last page and its length, and forking or extending it takes the same time at any length.
// `trim` cuts a page off from its parent, so a path may begin after the sequence's first page.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "cache/prefix_index.h"
#include "cascadekv/kv.h"

namespace cascadekv::cache {

/// A sequence, as the path from a root of the tree to `last`. It owns one reference to that page.
struct Chain {
  PageId last = kNoPage;
  int32_t length = 0;  ///< In tokens.
};

/// The page lists of some chains, in CSR form.
struct PageLists {
  std::vector<int32_t> indptr;
  std::vector<PageId> indices;
};

/// Arguments arrive validated. An operation that throws has changed no chain.
class BlockManager {
 public:
  /// Makes the copies in the pool. The books change only if it returns.
  using CopyPages = std::function<void(std::span<const PageCopy>)>;

  explicit BlockManager(int32_t page_size) : page_size_(page_size) {}

  [[nodiscard]] int32_t pages_used() const { return used_; }
  [[nodiscard]] int64_t pages_saved() const { return listed_ - used_; }
  [[nodiscard]] int32_t pages_cached() const { return index_.idle_pages(); }
  /// Every page that is used or cached has an id below this. The lowest free ids are handed out first.
  [[nodiscard]] int32_t page_end() const { return static_cast<int32_t>(pages_.size()); }

  [[nodiscard]] Chain fork(const Chain& chain) noexcept;
  /// Whether the page of the token at `position` has not been trimmed off.
  [[nodiscard]] bool holds(const Chain& chain, int32_t position) const noexcept;
  /// A length of 0 frees the chain. At any other, it must hold its last token.
  void truncate(Chain& chain, int32_t length) noexcept;
  /// Releases the pages that no chain's next token sees within `window`. `chains` are all that exist. An
  /// indexed page keeps its parent, which is part of its key.
  void trim(std::span<Chain* const> chains, int32_t window);

  /// The pages that `extend` would take.
  [[nodiscard]] int64_t demand(std::span<Chain* const> chains, std::span<const int32_t> counts) const;
  /// Adds counts[i] tokens to chains[i], and copies each shared last page that they would be written to.
  /// A pool of `capacity` pages must hold the used pages and the demand; cached pages are evicted as needed.
  void extend(std::span<Chain* const> chains, std::span<const int32_t> counts, int32_t capacity,
              const CopyPages& copy_pages);
  /// Also right for a chain that has been freed since the last `extend` or `compact`. Pages that were trimmed
  /// off are kNoPage.
  void list_pages(std::span<const Chain> chains, PageLists& lists) const;

  /// A chain of the longest remembered prefix of `tokens`, in whole pages.
  [[nodiscard]] Chain match(std::span<const int32_t> tokens);
  /// Indexes the whole pages of the chain's first `tokens`. Where an equal page is indexed already, the chain
  /// switches to that one. Throws ValueError if one of its pages is indexed under other tokens. A chain that
  /// has lost pages to `trim` is not indexed.
  void remember(Chain& chain, std::span<const int32_t> tokens);
  void forget() noexcept;

  /// Renumbers the pages so that none below page_end() is free. `chains` are all that exist.
  void compact(std::span<Chain* const> chains, const CopyPages& copy_pages);

 private:
  struct Page {
    PageId parent = kNoPage;
    int32_t references = 0;  ///< From chains that end in it, and from children that have references.
  };

  [[nodiscard]] int32_t pages_in(int32_t tokens) const { return ceil_div(tokens, page_size_); }
  [[nodiscard]] PageId page_at(const Chain& chain, int32_t position) const noexcept;
  [[nodiscard]] std::vector<size_t> copy_on_write(std::span<Chain* const> chains,
                                                  std::span<const int32_t> counts) const;
  [[nodiscard]] std::vector<PageId> take_pages(int64_t count, int32_t capacity);
  void add_free(PageId page) noexcept;
  void acquire(PageId page) noexcept;
  void release(PageId page) noexcept;
  void repoint(PageId& reference, PageId page) noexcept;
  void append(Chain& chain, PageId page) noexcept;

  int32_t page_size_;
  std::vector<Page> pages_;
  std::vector<PageId> free_;  // A min-heap, with room reserved for every page.
  PrefixIndex index_;
  int32_t used_ = 0;
  int64_t listed_ = 0;  // The sum of all chains' page counts.
};

}  // namespace cascadekv::cache
