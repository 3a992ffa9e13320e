#include "plan/capacity.h"

#include <cmath>

#include "cascadekv/errors.h"
#include "contract/text.h"
#include "plan/cells.h"
#include "plan/splitting.h"

namespace cascadekv::planner {
namespace {

/// A TileQuery is small, so every row gets room to be in this many tiles.
constexpr double kTilesPerRow = 32;
/// A partial state is large. Every row gets room for two, and every request for those of a deep tree.
constexpr double kStatesPerRow = 2;
constexpr double kStatesPerRequest = 8;
/// The room grows with num_splits up to this value.
constexpr int64_t kMaxReservedSplits = 64;
/// A node may end inside a page, which its children list again. A request adds at most two nodes.
constexpr double kRepeatedPagesPerRequest = 2;

int64_t entries_in(const PageTable& table) {
  int64_t entries = 0;
  for (const int32_t length : table.lengths) entries += ceil_div<int64_t>(length, table.page_size);
  return entries;
}

int64_t entries_in(const Batch& batch) {
  if (const auto* table = std::get_if<PageTable>(&batch.table)) return entries_in(*table);
  int64_t entries = 0;
  for (const Level& level : std::get<std::span<const Level>>(batch.table)) entries += entries_in(level.table);
  return entries;
}

/// The capacity, in a type whose products cannot overflow.
struct Bounds {
  double levels;
  double requests;
  double rows;
  double entries;         // Of the page lists, if nothing is shared.
  double tokens;          // Of all requests together.
  double request_tokens;  // Of one request.
};

Bounds bounds_of(const Capacity& capacity, const Batch& first, int32_t page_size) {
  const auto* levels = std::get_if<std::span<const Level>>(&first.table);
  const auto requests = static_cast<double>(capacity.requests);
  const auto listed = static_cast<double>(capacity.table_entries);
  // A level lists a node once, however many requests read it for themselves.
  const double entries = levels == nullptr ? listed : listed * requests;
  return {.levels = levels == nullptr ? 1 : static_cast<double>(levels->size()),
          .requests = requests,
          .rows = static_cast<double>(capacity.rows),
          .entries = entries,
          .tokens = entries * page_size,
          .request_tokens = std::min<double>(listed * page_size, kMaxCount)};
}

/// The partial states to reserve for sharing and split-KV.
double states_for(const Bounds& bounds, const PlanOptions& options, const Costs& costs) {
  const double level_rows = bounds.levels * bounds.rows;
  // A batch-invariant plan cannot fall back to fewer splits, so it gets room for the worst case.
  if (options.batch_invariant && options.num_splits) {
    return level_rows *
           std::clamp<double>(static_cast<double>(*options.num_splits), 1, bounds.request_tokens + 1);
  }
  if (options.batch_invariant) {
    // Beside its whole cells, a row has the last one of each level and the one in which its window starts.
    return level_rows + bounds.rows +
           std::min(most_cells(static_cast<int32_t>(bounds.request_tokens)) * bounds.rows,
                    bounds.tokens / kCellKeysPerQuery);
  }
  const double unsplit =
      std::max(kStatesPerRow * bounds.rows, level_rows) + kStatesPerRequest * bounds.requests;
  const int64_t splits = std::clamp<int64_t>(options.num_splits.value_or(1), 1, kMaxReservedSplits);
  return unsplit * static_cast<double>(splits) +
         kMaxDeviceFills * costs.states_to_fill_device(options.capacity->rows);
}

/// The further partial states that max_item_keys can require, if every row sees the longest possible request.
double states_for_long_requests(const Bounds& bounds, const Costs& costs) {
  if (costs.machine().max_item_keys == kMaxCount) return 0;
  const double aligned_tokens = bounds.request_tokens + bounds.levels * costs.machine().key_alignment;
  return bounds.rows * std::floor(aligned_tokens / longest_cell(costs));
}

}  // namespace

void check_capacity(const Capacity& capacity, const Batch& batch, const Requests& requests) {
  const auto check = [](const char* name, int64_t limit, int64_t count) {
    if (limit < 0 || limit > kMaxCount) {
      throw ValueError(text("capacity.", name, " is ", limit, ", expected 0 to ", kMaxCount));
    }
    if (count > limit) {
      throw ValueError(text("the batch has ", count, ' ', name, ", but the capacity is ", limit));
    }
  };
  check("requests", capacity.requests, std::ssize(requests.list));
  check("rows", capacity.rows, requests.rows);
  check("table_entries", capacity.table_entries, entries_in(batch));
}

int32_t checked_rows(const Capacity& capacity, int32_t requests,
                     std::optional<std::span<const int32_t>> q_lens) {
  const std::vector<int32_t> zeros(requests + 1);
  const Batch keyless{PageTable{zeros, {}, std::span(zeros).first(requests), 1}, q_lens};
  const Requests read = read_requests(keyless, {});
  check_capacity(capacity, keyless, read);
  return read.rows;
}

ScheduleSize room_for(const Batch& first, const PlanOptions& options, int32_t page_size, const Costs& costs) {
  const auto checked = [](double count) {
    if (count > kMaxCount) {
      throw ValueError(text("the capacity needs tables past the limit of ", kMaxCount, " entries"));
    }
    return static_cast<int32_t>(count);
  };
  const Bounds bounds = bounds_of(*options.capacity, first, page_size);
  const double states = states_for(bounds, options, costs);
  const int32_t slices = costs.slicing().count;
  checked((states + bounds.rows) * slices);  // The tasks.
  // Few batches come near this worst case, so it does not refuse a capacity. No schedule passes the limits.
  const double slots = std::min<double>(states + states_for_long_requests(bounds, costs), kMaxCount);
  const int32_t max_items = kMaxCount / slices;
  // An item writes a partial state or a final row. In a batch-invariant plan, each of those has a TileQuery
  // of its own, and each cell may list a page again.
  const auto with_cells = [&](double count) {
    return static_cast<int32_t>(
        std::min<double>(checked(count) + (options.batch_invariant ? slots + bounds.rows : 0), kMaxCount));
  };
  return {.items = checked(std::min<double>(slots + bounds.rows, max_items)),
          .queries = with_cells(std::max(kTilesPerRow, bounds.levels) * bounds.rows),
          .pages = with_cells(bounds.entries + kRepeatedPagesPerRequest * bounds.requests),
          .merges = checked(bounds.rows),
          .slots = checked(slots)};
}

ScheduleSize room_for_entries(ScheduleSize room, const Capacity& capacity, int64_t entries) {
  room.pages -= static_cast<int32_t>(std::max<int64_t>(0, capacity.table_entries - entries));
  return room;
}

}  // namespace cascadekv::planner
