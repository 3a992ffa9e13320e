#include "cache/prefix_index.h"

#include <algorithm>
#include <string_view>

namespace cascadekv::cache {

bool PrefixIndex::Key::operator==(const Key& other) const {
  return parent == other.parent && std::ranges::equal(tokens, other.tokens);
}

size_t PrefixIndex::Hash::operator()(const Key& key) const noexcept {
  const std::string_view bytes(reinterpret_cast<const char*>(key.tokens.data()), key.tokens.size_bytes());
  return std::hash<std::string_view>{}(bytes) + static_cast<size_t>(key.parent);
}

PageId PrefixIndex::find(PageId parent, Tokens tokens) const {
  const auto found = pages_.find({parent, tokens});
  return found == pages_.end() ? kNoPage : found->second;
}

void PrefixIndex::insert(PageId page, PageId parent, Tokens tokens) {
  std::list<Entry> added{{page, parent, {tokens.begin(), tokens.end()}}};
  entries_.emplace(page, added.begin());
  try {
    pages_.emplace(Key{parent, added.front().tokens}, page);
  } catch (...) {
    entries_.erase(page);
    throw;
  }
  held_.splice(held_.end(), added);
}

void PrefixIndex::mark_idle(PageId page) noexcept {
  idle_.splice(idle_.end(), held_, entries_.find(page)->second);
}

void PrefixIndex::mark_held(PageId page) noexcept {
  held_.splice(held_.end(), idle_, entries_.find(page)->second);
}

PageId PrefixIndex::evict() noexcept {
  const Entry& oldest = idle_.front();
  const PageId page = oldest.page;
  pages_.erase({oldest.parent, oldest.tokens});
  entries_.erase(page);
  idle_.pop_front();
  return page;
}

PrefixIndex PrefixIndex::renumbered(std::span<const PageId> new_ids) const {
  PrefixIndex result;
  const auto add = [&](const Entry& entry) {
    result.insert(new_ids[entry.page], entry.parent == kNoPage ? kNoPage : new_ids[entry.parent],
                  entry.tokens);
  };
  for (const Entry& entry : held_) add(entry);
  for (const Entry& entry : idle_) {
    add(entry);
    result.mark_idle(new_ids[entry.page]);
  }
  return result;
}

}  // namespace cascadekv::cache
