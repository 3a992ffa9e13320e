// The block manager against a model that keeps every sequence's tokens whole. A page stores tokens, not keys.
#include "cache/block_manager.h"

#include <gtest/gtest.h>

#include <list>
#include <set>
#include <stdexcept>

#include "support/random.h"

namespace cascadekv::test {
namespace {

using cache::Chain;
using Tokens = std::vector<int32_t>;

constexpr int32_t kPageSize = 3;
constexpr int32_t kCapacity = 60;

class Blocks : public testing::Test {
 protected:
  struct Entry {
    Chain chain;
    Tokens tokens;
  };

  [[nodiscard]] Tokens pages_of(const Chain& chain) const {
    cache::PageLists lists;
    manager.list_pages({&chain, 1}, lists);
    return lists.indices;
  }

  void copy(std::span<const PageCopy> copies) {
    for (const auto [source, target] : copies) pool.at(target) = pool.at(source);
  }

  /// Few distinct tokens, so that prefixes often match.
  Tokens draw(int64_t count) {
    Tokens tokens;
    while (std::ssize(tokens) < count) tokens.push_back(random.chance(0.9) ? 0 : 1);
    return tokens;
  }

  void extend_some(bool fails) {
    std::vector<Entry*> members;
    std::vector<Chain*> chains;
    Tokens counts;
    for (Entry& entry : entries) {
      if (random.chance(0.5)) continue;
      members.push_back(&entry);
      chains.push_back(&entry.chain);
      counts.push_back(random.pick({0, 1, 1, 2, 7}));
    }
    const int32_t used = manager.pages_used();
    const int64_t demand = manager.demand(chains, counts);
    if (used + demand > kCapacity) return;
    try {
      manager.extend(chains, counts, kCapacity, [&](std::span<const PageCopy> copies) {
        if (fails) throw std::runtime_error("the copy fails");
        copy(copies);
      });
    } catch (const std::runtime_error&) {
      EXPECT_EQ(manager.pages_used(), used);
      return;
    }
    EXPECT_LE(manager.pages_used(), used + demand);
    for (size_t index = 0; index < members.size(); ++index) {
      Tokens& tokens = members[index]->tokens;
      const Tokens pages = pages_of(members[index]->chain);
      for (const int32_t token : draw(counts[index])) {
        pool.at(pages.at(tokens.size() / kPageSize))[tokens.size() % kPageSize] = token;
        tokens.push_back(token);
      }
    }
  }

  void match() {
    Tokens tokens = draw(20);
    const Chain chain = manager.match(tokens);
    tokens.resize(chain.length);
    matched += chain.length;
    entries.push_back({chain, tokens});
  }

  void compact() {
    std::vector<Chain*> chains;
    for (Entry& entry : entries) chains.push_back(&entry.chain);
    manager.compact(chains, [&](std::span<const PageCopy> moves) { copy(moves); });
    EXPECT_EQ(manager.page_end(), manager.pages_used() + manager.pages_cached());
  }

  void act() {
    if (entries.empty()) {
      match();
      return;
    }
    const auto entry = std::next(entries.begin(), random.between(0, std::ssize(entries) - 1));
    const int32_t some = random.between(0, entry->chain.length);
    switch (random.between(entries.size() < 8 ? 0 : 2, 9)) {
      case 0: match(); break;
      case 1: entries.push_back({manager.fork(entry->chain), entry->tokens}); break;
      case 2:
        manager.truncate(entry->chain, some);
        entry->tokens.resize(some);
        break;
      case 3:
        manager.truncate(entry->chain, 0);
        entries.erase(entry);
        break;
      case 4: manager.remember(entry->chain, std::span(entry->tokens).first(some)); break;
      case 5: random.chance(0.05) ? manager.forget() : compact(); break;
      default: extend_some(random.chance(0.1));
    }
  }

  void check() const {
    std::vector<Chain> chains;
    for (const Entry& entry : entries) chains.push_back(entry.chain);
    cache::PageLists lists;
    manager.list_pages(chains, lists);
    auto first = lists.indptr.begin();
    for (const Entry& entry : entries) {
      Tokens stored;
      for (int32_t at = 0; at < entry.chain.length; ++at) {
        stored.push_back(pool.at(lists.indices.at(*first + at / kPageSize))[at % kPageSize]);
      }
      ASSERT_EQ(stored, entry.tokens);
      ++first;
    }
    EXPECT_EQ(manager.pages_used(), std::ssize(std::set(lists.indices.begin(), lists.indices.end())));
    EXPECT_EQ(manager.pages_used() + manager.pages_saved(), std::ssize(lists.indices));
  }

  Random random{"blocks"};
  cache::BlockManager manager{kPageSize};
  std::vector<std::array<int32_t, kPageSize>> pool{kCapacity};
  std::list<Entry> entries;
  int64_t matched = 0;
};

TEST_F(Blocks, HoldEverySequencesTokensThroughRandomOperations) {
  for (int round = 0; round < 20'000 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    act();
    check();
  }
  EXPECT_GT(matched, 1000);
  for (Entry& entry : entries) manager.truncate(entry.chain, 0);
  entries.clear();
  manager.forget();
  compact();
  EXPECT_EQ(manager.page_end(), 0);
}

}  // namespace
}  // namespace cascadekv::test
