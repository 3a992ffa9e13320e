#include "plan/capacity.h"

#include "cascadekv/errors.h"
#include "contract/text.h"
#include "plan/splitting.h"

namespace cascadekv::planner {
namespace {

/// Tile queries are small, so every row may be in this many tiles.
constexpr double kTilesPerRow = 32;
/// Partial states are large. Every row gets room for two, and every request for a deep tree.
constexpr double kStatesPerRow = 2;
constexpr double kStatesPerRequest = 8;
constexpr int64_t kMostForcedSplits = 64;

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

}  // namespace

void check_capacity(const Capacity& capacity, const Batch& batch, const Requests& requests) {
  const auto check = [](const char* name, int64_t limit, int64_t count) {
    if (limit < 0 || limit > kMaxCount) {
      throw ValueError(text("capacity.", name, " is ", limit, ", expected 0 to ", kMaxCount));
    }
    if (count > limit)
      throw ValueError(text("the batch has ", count, ' ', name, ", but the capacity is ", limit));
  };
  check("requests", capacity.requests, std::ssize(requests.list));
  check("rows", capacity.rows, requests.rows);
  check("table_entries", capacity.table_entries, entries_in(batch));
}

ScheduleSize room_for(const Capacity& capacity, const Batch& first, const Requests& requests,
                      const PlanOptions& options, const Costs& costs) {
  const auto* given = std::get_if<std::span<const Level>>(&first.table);
  const double levels = given == nullptr ? 1 : static_cast<double>(given->size());
  const auto rows = static_cast<double>(capacity.rows);
  const auto members = static_cast<double>(capacity.requests);
  // A level lists a node once, however many requests read it for themselves.
  const double entries = static_cast<double>(capacity.table_entries) * (given == nullptr ? 1 : members);
  const double tokens = entries * requests.page_size;
  const auto forced = static_cast<double>(std::min(options.num_splits.value_or(1), kMostForcedSplits));

  double slots = (std::max(kStatesPerRow, levels) * rows + kStatesPerRequest * members) * forced;
  if (options.batch_invariant) {
    slots += std::min(kMostFixedPieces * rows, tokens / kFixedKeysPerQuery);
  } else {
    const MachineModel& machine = costs.machine();
    const double tasks = 2.0 * machine.pieces_per_worker * machine.workers;  // Equal cuts may halve a piece.
    const int32_t tasks_per_item = machine.tiles.front().spans_heads ? 1 : costs.slicing().count;
    slots +=
        tasks * std::min<double>(costs.queries_per_tile(), rows) / tasks_per_item + tokens / kKeysInOneSum;
  }
  const auto counted = [](double count) {
    if (count > kMaxCount)
      throw ValueError(text("the capacity needs tables past the limit of ", kMaxCount, " entries"));
    return static_cast<int32_t>(count);
  };
  counted((slots + rows) * costs.slicing().count);
  return {.items = counted(slots + rows),  // An item writes a partial state or a final row.
          .queries = counted(std::max(kTilesPerRow, levels) * rows),
          .pages = counted(entries + 2 * members),  // Two nodes may have a page in common.
          .merges = counted(rows),
          .slots = counted(slots)};
}

}  // namespace cascadekv::planner
