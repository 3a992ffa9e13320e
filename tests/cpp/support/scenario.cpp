#include "support/scenario.h"

#include <algorithm>

namespace cascadekv::test {
namespace {

/// Calls visit(row, request) for each use of a row of the table.
template <typename Visit>
void for_each_use(const Table& table, Visit visit) {
  int32_t request = 0;
  for (int32_t row = 0; row < std::ssize(table.requests); ++row) {
    for (int32_t user = 0; user < table.requests[row]; ++user) visit(row, request++);
  }
}

}  // namespace

void Table::add(const Integers& pages, int32_t length, int32_t users) {
  indices.insert(indices.end(), pages.begin(), pages.end());
  indptr.push_back(static_cast<int32_t>(indices.size()));
  lengths.push_back(length);
  requests.push_back(users);
}

Batch Scenario::batch() const {
  if (!has_levels) return {tables.at(0).view(), q_lens};
  levels_.resize(tables.size());
  for (size_t depth = 0; depth < tables.size(); ++depth) {
    levels_[depth] = {tables[depth].view(), tables[depth].requests};
  }
  return {std::span<const Level>(levels_), q_lens};
}

Integers Scenario::lengths() const {
  Integers lengths(q_lens.size(), 0);
  for (const Table& table : tables) {
    for_each_use(table, [&](int32_t row, int32_t request) { lengths[request] += table.lengths[row]; });
  }
  return lengths;
}

int32_t Scenario::window_begin(int32_t position) const {
  return options.window ? static_cast<int32_t>(std::max<int64_t>(0, position - *options.window + 1)) : 0;
}

std::vector<Integers> Scenario::slots() const {
  std::vector<Integers> slots(q_lens.size());
  for (const Table& table : tables) {
    for_each_use(table, [&](int32_t row, int32_t request) {
      for (int32_t token = 0; token < table.lengths[row]; ++token) {
        const int32_t page = table.indices[table.indptr[row] + token / table.page_size];
        slots[request].push_back(page * table.page_size + token % table.page_size);
      }
    });
  }
  return slots;
}

std::vector<Sight> Scenario::sights() const {
  const Integers length = lengths();
  std::vector<Sight> sights;
  for (int32_t request = 0; request < std::ssize(q_lens); ++request) {
    for (int32_t position = length[request] - q_lens[request]; position < length[request]; ++position) {
      sights.push_back(
          {request, window_begin(position), options.causal ? position + 1 : length[request], position});
    }
  }
  return sights;
}

std::vector<bool> Scenario::seen_slots() const {
  const std::vector<Integers> all_slots = slots();
  std::vector<bool> seen(static_cast<size_t>(pool_pages) * page_size());
  Integers marked(q_lens.size(), 0);  // A request's later queries never see further back.
  for (const auto& [request, begin, end, own_position] : sights()) {
    for (int32_t& position = marked[request] = std::max(marked[request], begin); position < end; ++position) {
      seen.at(all_slots[request][position]) = true;
    }
  }
  return seen;
}

void Scenario::drop_dead_entries() {
  const Integers length = lengths();
  Integers level_begin(q_lens.size(), 0);
  for (Table& table : tables) {
    Integers first_live = table.lengths;
    for_each_use(table, [&](int32_t row, int32_t request) {
      const int32_t first_seen = window_begin(length[request] - std::max(1, q_lens[request]));
      first_live[row] = std::min(first_live[row], first_seen - level_begin[request]);
      level_begin[request] += table.lengths[row];
    });
    for (size_t row = 0; row < first_live.size(); ++row) {
      std::fill_n(table.indices.begin() + table.indptr[row], first_live[row] / table.page_size, -1);
    }
  }
}

Scenario dense_scenario(int32_t keys, int32_t queries) {
  Scenario scenario;
  scenario.tables.emplace_back(Table{.page_size = keys}).add({0}, keys);
  scenario.q_lens = {queries};
  scenario.pool_pages = 1;
  return scenario;
}

Scenario shared_prefix(int32_t prefix, const Integers& suffixes, int32_t queries, int32_t page_size,
                       Random& random) {
  constexpr int32_t kUnusedPages = 3;
  const auto pages_for = [&](int32_t tokens) { return (tokens + page_size - 1) / page_size; };
  Scenario scenario;
  scenario.q_lens.assign(suffixes.size(), queries);
  scenario.pool_pages = pages_for(prefix) + kUnusedPages;
  for (const int32_t suffix : suffixes) scenario.pool_pages += pages_for(suffix);

  const Integers ids = random.permutation(scenario.pool_pages);
  const auto prefix_end = ids.begin() + pages_for(prefix);
  auto next = prefix_end;
  Table& table = scenario.tables.emplace_back(Table{.page_size = page_size});
  for (const int32_t suffix : suffixes) {
    Integers pages(ids.begin(), prefix_end);
    pages.insert(pages.end(), next, next + pages_for(suffix));
    next += pages_for(suffix);
    table.add(pages, prefix + suffix);
  }
  return scenario;
}

}  // namespace cascadekv::test
