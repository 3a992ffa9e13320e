// Finds remembered pages by their tokens, and orders the idle ones for eviction.
#pragma once

#include <list>
#include <span>
#include <unordered_map>
#include <vector>

#include "contract/common.h"

namespace cascadekv::cache {

using PageId = int32_t;
inline constexpr PageId kNoPage = -1;

/// A page is keyed by its parent page and its own tokens. Keys are compared whole, so a hit is never a hash
/// collision.
class PrefixIndex {
 public:
  using Tokens = std::span<const int32_t>;

  [[nodiscard]] PageId find(PageId parent, Tokens tokens) const;
  [[nodiscard]] bool contains(PageId page) const { return !entries_.empty() && entries_.contains(page); }
  [[nodiscard]] int32_t idle_pages() const { return static_cast<int32_t>(idle_.size()); }

  /// The page is held by a sequence, and is not in the index yet.
  void insert(PageId page, PageId parent, Tokens tokens);
  void mark_idle(PageId page) noexcept;
  void mark_held(PageId page) noexcept;
  /// Removes the page that has been idle the longest, and returns it.
  PageId evict() noexcept;
  /// The same index once every page p has become new_ids[p].
  [[nodiscard]] PrefixIndex renumbered(std::span<const PageId> new_ids) const;

 private:
  struct Entry {
    PageId page;
    PageId parent;
    std::vector<int32_t> tokens;
  };
  struct Key {
    PageId parent;
    Tokens tokens;  ///< Those of an Entry, or of a query.
    bool operator==(const Key& other) const;
  };
  struct Hash {
    size_t operator()(const Key& key) const noexcept;
  };

  // Entries are spliced between the lists, which keeps iterators valid and allocates nothing.
  std::list<Entry> held_;
  std::list<Entry> idle_;  // The longest idle first.
  std::unordered_map<PageId, std::list<Entry>::iterator> entries_;
  std::unordered_map<Key, PageId, Hash> pages_;
};

}  // namespace cascadekv::cache
