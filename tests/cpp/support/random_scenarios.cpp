#include <algorithm>

#include "support/scenario.h"

namespace cascadekv::test {
namespace {

struct Sequence {
  Integers pages;
  int32_t length = 0;
};

/// The sizes of one scenario.
struct Scale {
  explicit Scale(Random& random)
      : page_size(random.pick({1, 3, 16, 16, 64})),
        requests(random.between(1, random.pick({4, 12, 40}))),
        run_tokens(random.pick({8, 70, 400})) {}

  int32_t page_size;
  int32_t requests;
  int32_t run_tokens;  // The most that one node adds.
};

void grow(Sequence& sequence, int32_t tokens, int32_t page_size, int32_t& pool_pages) {
  sequence.length += tokens;
  while (std::ssize(sequence.pages) * page_size < sequence.length) sequence.pages.push_back(pool_pages++);
}

/// Starts a sequence with some pages of another.
Sequence fork(const Sequence& parent, bool may_end_inside, int32_t page_size, Random& random) {
  const int32_t tokens = random.chance(0.4) ? parent.length : random.between(0, parent.length);
  const int32_t pages = (tokens + (may_end_inside ? page_size - 1 : 0)) / page_size;
  return {{parent.pages.begin(), parent.pages.begin() + pages}, std::min(tokens, pages * page_size)};
}

void shuffle_pages(Scenario& scenario, Random& random) {
  const Integers ids = random.permutation(++scenario.pool_pages);
  for (Table& table : scenario.tables) {
    for (int32_t& page : table.indices) page = page < 0 ? page : ids[page];
  }
}

Scenario make_forest(bool is_plain, Random& random) {
  const Scale scale(random);
  Scenario scenario;
  std::vector<Sequence> sequences;
  for (int32_t index = 0; index < scale.requests; ++index) {
    Sequence sequence;
    if (index > 0 && random.chance(0.85)) {
      const Sequence& parent = sequences[random.between(0, index - 1)];
      sequence = fork(parent, !is_plain && random.chance(0.5), scale.page_size, random);
    }
    if (random.chance(0.75)) {
      grow(sequence, random.between(1, scale.run_tokens), scale.page_size, scenario.pool_pages);
    }
    sequences.push_back(sequence);
  }
  Table& table = scenario.tables.emplace_back(Table{.page_size = scale.page_size});
  for (const int32_t index : random.permutation(scale.requests)) {
    Sequence& sequence = sequences[index];
    sequence.pages.insert(sequence.pages.end(), random.pick({0, 0, 2}), -1);
    table.add(sequence.pages, sequence.length);
  }
  scenario.q_lens.assign(scale.requests, 1);
  shuffle_pages(scenario, random);
  return scenario;
}

void choose_queries_and_options(Scenario& scenario, Random& random) {
  const int32_t most_queries = random.pick({1, 1, 5, 40});
  if (most_queries > 1) {
    for (int32_t& count : scenario.q_lens) count = random.chance(0.15) ? 0 : random.between(1, most_queries);
  }
  if (random.chance(0.1)) scenario.q_lens.back() = random.between(100, 200);
  PlanOptions& options = scenario.options;
  options.causal = random.chance(0.6);
  options.share = random.pick({Share::automatic, Share::always, Share::always, Share::off});
  if (random.chance(0.3)) options.num_splits = random.pick({1, 2, 3, 7});
  if (random.chance(0.4)) options.window = random.between(1, random.pick({4, 60, 500}));
  if (random.chance(0.8)) scenario.drop_dead_entries();
}

}  // namespace

Scenario random_plain_forest(Random& random) { return make_forest(true, random); }

Scenario random_forest(Random& random) {
  Scenario scenario = make_forest(false, random);
  choose_queries_and_options(scenario, random);
  return scenario;
}

Scenario random_levels(Random& random) {
  const Scale scale(random);
  const bool is_nested = random.chance(0.5);
  Scenario scenario;
  scenario.has_levels = true;
  scenario.tables.assign(random.between(1, 4), Table{.page_size = scale.page_size});
  Integers groups{scale.requests};
  for (Table& table : scenario.tables) {
    for (int32_t left : groups) {
      while (left > 0) {
        const int32_t users = random.between(0, left);
        Sequence node;
        if (random.chance(0.85)) {
          grow(node, random.between(1, scale.run_tokens), scale.page_size, scenario.pool_pages);
        }
        table.add(node.pages, node.length, users);
        left -= users;
      }
    }
    if (is_nested) groups = table.requests;
  }
  scenario.q_lens.assign(scale.requests, 1);
  shuffle_pages(scenario, random);
  choose_queries_and_options(scenario, random);
  return scenario;
}

}  // namespace cascadekv::test
