// Batches of requests that own their tables, and what each query should see.
#pragma once

#include <vector>

#include "support/random.h"

namespace cascadekv::test {

using Integers = std::vector<int32_t>;

struct Table {
  int32_t page_size = 16;
  Integers indptr{0};
  Integers indices{};
  Integers lengths{};
  Integers requests{};  ///< How many use each row.

  void add(const Integers& pages, int32_t length, int32_t users = 1);
  [[nodiscard]] PageTable view() const { return {indptr, indices, lengths, page_size}; }
};

/// A query sees positions [begin, end) of its request, which is empty unless begin < end.
struct Sight {
  int32_t request;
  int32_t begin;
  int32_t end;
  int32_t position;  ///< Its own.
};

class Scenario {
 public:
  std::vector<Table> tables;  ///< One, unless they are explicit levels.
  bool has_levels = false;
  Integers q_lens;
  PlanOptions options;
  int32_t pool_pages = 0;

  /// Valid until the scenario changes.
  [[nodiscard]] Batch batch() const;
  [[nodiscard]] int32_t page_size() const { return tables.at(0).page_size; }
  /// For each request and position, page * page_size + offset. It is negative in a dead entry.
  [[nodiscard]] std::vector<Integers> slots() const;
  /// For each row of q.
  [[nodiscard]] std::vector<Sight> sights() const;
  /// For each slot of the pool, whether any query sees it.
  [[nodiscard]] std::vector<bool> seen_slots() const;

  /// Puts -1 in the table entries that lie wholly behind the window.
  void drop_dead_entries();

 private:
  [[nodiscard]] Integers lengths() const;
  [[nodiscard]] int32_t window_begin(int32_t position) const;

  mutable std::vector<Level> levels_;
};

/// One request in one page, as dense attention has it.
Scenario dense_scenario(int32_t keys, int32_t queries);

/// Requests with `prefix` tokens in common, a whole number of pages, and then suffixes of their own.
/// The pages are shuffled, and a few are left unused.
Scenario shared_prefix(int32_t prefix, const Integers& suffixes, int32_t queries, int32_t page_size,
                       Random& random);

/// Prefix trees in shuffled order, in which shared pages are full and every key is visible.
Scenario random_plain_forest(Random& random);
/// With sharers that end inside shared pages, and any queries and options.
Scenario random_forest(Random& random);
/// Explicit levels, nested or not, with any queries and options.
Scenario random_levels(Random& random);

}  // namespace cascadekv::test
