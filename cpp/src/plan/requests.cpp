#include "plan/requests.h"

#include <string>

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::planner {
namespace {

void check_table(const PageTable& table, const std::string& name) {
  if (table.page_size < 1 || table.page_size > kMaxCount) {
    throw ValueError(text(name, ".page_size is ", table.page_size, ", expected 1 to ", kMaxCount));
  }
  const size_t count = table.lengths.size();
  if (table.indptr.size() != count + 1) {
    throw ValueError(text(name, ".indptr has ", table.indptr.size(), " entries, expected ", count + 1,
                          ", one more than lengths"));
  }
  if (table.indptr[0] < 0) throw ValueError(text(name, ".indptr[0] is ", table.indptr[0], ", expected >= 0"));
  for (size_t row = 0; row < count; ++row) {
    if (table.indptr[row + 1] < table.indptr[row]) {
      throw ValueError(text(name, ".indptr falls from ", table.indptr[row], " to ", table.indptr[row + 1],
                            " at entry ", row + 1, ", expected it never to fall"));
    }
  }
  if (static_cast<size_t>(table.indptr[count]) > table.indices.size()) {
    throw ValueError(text(name, ".indptr ends at ", table.indptr[count], ", but indices has only ",
                          table.indices.size(), " entries"));
  }
  for (size_t row = 0; row < count; ++row) {
    const int64_t pages = table.indptr[row + 1] - table.indptr[row];
    if (table.lengths[row] < 0 || table.lengths[row] > pages * table.page_size) {
      throw ValueError(text(name, ".lengths[", row, "] is ", table.lengths[row], ", expected 0 to ",
                            pages * table.page_size, " for its ", pages, " pages of ", table.page_size));
    }
  }
}

int64_t count_requests(const Level& level, const std::string& name) {
  if (level.requests.size() != level.table.lengths.size()) {
    throw ValueError(text(name, ".requests has ", level.requests.size(), " entries, expected ",
                          level.table.lengths.size(), ", one for each node of its table"));
  }
  int64_t total = 0;
  for (const int32_t count : level.requests) {
    if (count < 0) throw ValueError(text(name, ".requests holds ", count, ", expected counts >= 0"));
    total += count;
  }
  if (total > kMaxCount) throw ValueError(text(name, " has ", total, " requests, the limit is ", kMaxCount));
  return total;
}

/// Validates the levels, and returns each request's length over all of them.
std::vector<int64_t> total_lengths(std::span<const Level> levels) {
  if (levels.empty()) throw ValueError("table is an empty list, expected at least one level");
  std::vector<int64_t> lengths;
  for (size_t depth = 0; depth < levels.size(); ++depth) {
    const Level& level = levels[depth];
    const std::string name = text("table[", depth, "]");
    check_table(level.table, name + ".table");
    if (level.table.page_size != levels[0].table.page_size) {
      throw ValueError(text(name, " has page_size ", level.table.page_size, ", expected ",
                            levels[0].table.page_size, " like table[0]"));
    }
    const int64_t count = count_requests(level, name);
    if (depth == 0) lengths.resize(count);
    if (count != std::ssize(lengths)) {
      throw ValueError(
          text(name, " covers ", count, " requests, expected ", lengths.size(), " like table[0]"));
    }
    auto length = lengths.begin();
    for (size_t node = 0; node < level.requests.size(); ++node) {
      for (int32_t member = 0; member < level.requests[node]; ++member)
        *length++ += level.table.lengths[node];
    }
  }
  return lengths;
}

}  // namespace

Requests read_requests(const Batch& batch, const PlanOptions& options) {
  Requests requests;
  std::vector<int64_t> lengths;
  if (const auto* table = std::get_if<PageTable>(&batch.table)) {
    check_table(*table, "table");
    lengths.assign(table->lengths.begin(), table->lengths.end());
    requests.page_size = static_cast<int32_t>(table->page_size);
  } else {
    const auto levels = std::get<std::span<const Level>>(batch.table);
    lengths = total_lengths(levels);
    requests.page_size = static_cast<int32_t>(levels[0].table.page_size);
  }
  if (batch.q_lens && batch.q_lens->size() != lengths.size()) {
    throw ValueError(text("q_lens has ", batch.q_lens->size(), " entries, expected ", lengths.size(),
                          ", one for each request"));
  }
  if (options.window && *options.window < 1) {
    throw ValueError(text("window is ", *options.window, ", expected >= 1"));
  }
  requests.causal = options.causal;
  requests.window = static_cast<int32_t>(std::min<int64_t>(options.window.value_or(0), kMaxCount));

  requests.list.reserve(lengths.size());
  for (size_t index = 0; index < lengths.size(); ++index) {
    const int32_t queries = batch.q_lens ? (*batch.q_lens)[index] : 1;
    if (queries < 0) throw ValueError(text("q_lens[", index, "] is ", queries, ", expected >= 0"));
    if (queries > kMaxCount - requests.rows) {
      throw ValueError(text("q_lens add up to more than the limit of ", kMaxCount, " rows"));
    }
    if (lengths[index] > kMaxCount) {
      throw ValueError(text("request ", index, " has ", lengths[index], " tokens, the limit is ", kMaxCount));
    }
    Request request{requests.rows, queries, static_cast<int32_t>(lengths[index]), 0};
    request.first_key = queries == 0 ? request.length : requests.visible(request, 0).begin;
    requests.list.push_back(request);
    requests.rows += queries;
  }
  return requests;
}

}  // namespace cascadekv::planner
