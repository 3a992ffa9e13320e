#include "support/schedule_checks.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace cascadekv::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

std::span<const TileQuery> queries_of(const Schedule& schedule, const WorkItem& item) {
  return std::span(schedule.queries).subspan(item.first_query, item.queries);
}

int32_t slot_of(const Schedule& schedule, const WorkItem& item, int32_t key) {
  const int32_t page = schedule.pages.at(item.first_page + key / schedule.page_size);
  return page * schedule.page_size + key % schedule.page_size;
}

AssertionResult all_once(const Integers& counts, std::string_view what) {
  const auto wrong = std::ranges::find_if(counts, [](int32_t count) { return count != 1; });
  if (wrong == counts.end()) return AssertionSuccess();
  return AssertionFailure() << what << " " << wrong - counts.begin() << " comes " << *wrong << " times";
}

}  // namespace

AssertionResult covers_visible_keys(const Schedule& schedule, const Scenario& scenario) {
  const std::vector<Integers> slots = scenario.slots();
  const std::vector<Sight> sights = scenario.sights();
  std::vector<Integers> visits;
  visits.reserve(sights.size());
  for (const Sight& sight : sights) visits.emplace_back(std::max(0, sight.end - sight.begin), 0);

  for (const WorkItem& item : schedule.items) {
    for (const TileQuery& query : queries_of(schedule, item)) {
      const auto [request, begin, end, own_position] = sights.at(query.row);
      // Positions come from request_end, so a wrong one shows as a wrong slot.
      const int32_t origin = static_cast<int32_t>(slots[request].size()) - query.request_end;
      if (origin + query.position != own_position) {
        return AssertionFailure() << "row " << query.row << " is put at " << origin + query.position;
      }
      const int32_t key_end = std::min(item.key_end, query.visible_end);
      for (int32_t key = std::max(item.key_begin, query.visible_begin); key < key_end; ++key) {
        const int32_t position = origin + key;
        if (position < begin || position >= end || slot_of(schedule, item, key) != slots[request][position]) {
          return AssertionFailure() << "row " << query.row << ", which sees [" << begin << ", " << end
                                    << "), gets slot " << slot_of(schedule, item, key) << " for " << position;
        }
        ++visits[query.row][position - begin];
      }
    }
  }
  for (size_t row = 0; row < visits.size(); ++row) {
    AssertionResult outcome = all_once(visits[row], "visible key");
    if (!outcome) return outcome << " for row " << row;
  }
  return AssertionSuccess();
}

AssertionResult names_requests_and_positions(const Schedule& schedule, const Scenario& scenario) {
  const std::vector<Sight> sights = scenario.sights();
  Integers rows_end(scenario.q_lens.size());
  std::partial_sum(scenario.q_lens.begin(), scenario.q_lens.end(), rows_end.begin());
  for (const TileQuery& query : schedule.queries) {
    const int32_t request = sights.at(query.row).request;
    // A request's last row sits at its last key.
    const int32_t position = query.request_end - (rows_end[request] - query.row);
    if (query.request != request || query.position != position) {
      return AssertionFailure() << "row " << query.row << " has request " << query.request << " and position "
                                << query.position << ", expected " << request << " and " << position;
    }
  }
  return AssertionSuccess();
}

AssertionResult isolates_requests(const Schedule& schedule, const Scenario& scenario) {
  const std::vector<Integers> slots = scenario.slots();
  const std::vector<Sight> sights = scenario.sights();
  Integers first_keys(slots.size(), kMaxCount);
  for (const Sight& sight : sights)
    first_keys[sight.request] = std::min(first_keys[sight.request], sight.begin);

  for (const WorkItem& item : schedule.items) {
    int32_t checked = -1;
    for (const TileQuery& query : queries_of(schedule, item)) {
      const int32_t request = sights.at(query.row).request;
      if (std::exchange(checked, request) == request) continue;
      const auto length = static_cast<int32_t>(slots[request].size());
      for (int32_t key = item.key_begin; key < item.key_end; ++key) {
        const int32_t position = length - query.request_end + key;
        if (position < first_keys[request] || position >= length ||
            slot_of(schedule, item, key) != slots[request][position]) {
          return AssertionFailure() << "request " << request << ", which sees [" << first_keys[request]
                                    << ", " << length << "), is in a tile that reads slot "
                                    << slot_of(schedule, item, key) << " for " << position;
        }
      }
    }
  }
  return AssertionSuccess();
}

AssertionResult keeps_items_within_limits(const Schedule& schedule, const MachineModel& machine) {
  for (const WorkItem& item : schedule.items) {
    const int32_t keys = item.key_end - item.key_begin;
    if (item.queries < 1 || item.key_begin < 0 || keys < 1 || keys > machine.max_item_keys) {
      return AssertionFailure() << "an item has " << item.queries << " queries and keys [" << item.key_begin
                                << ", " << item.key_end << ")";
    }
  }
  for (const WorkItem& item : std::span(schedule.items).last(schedule.short_items.count)) {
    if (item.band_size != 1 || item.queries * schedule.slicing.width > machine.short_item_rows ||
        item.key_end - item.key_begin > machine.short_item_keys) {
      return AssertionFailure() << "the item of query " << item.first_query << " is not short";
    }
  }
  return AssertionSuccess();
}

AssertionResult reads_only_live_slots(const planner::Planned& planned, const Scenario& scenario) {
  const Schedule& schedule = planned.schedule;
  const std::vector<bool> seen = scenario.seen_slots();
  int32_t highest_page = -1;
  for (const WorkItem& item : schedule.items) {
    for (int32_t key = item.key_begin; key < item.key_end; ++key) {
      const int32_t slot = slot_of(schedule, item, key);
      if (slot < 0 || !seen.at(slot)) return AssertionFailure() << "reads the dead slot " << slot;
      highest_page = std::max(highest_page, slot / schedule.page_size);
    }
  }
  if (planned.demands.highest_page == highest_page) return AssertionSuccess();
  return AssertionFailure() << "demands page " << planned.demands.highest_page << ", reads " << highest_page;
}

AssertionResult writes_everything_once(const Schedule& schedule, int32_t rows) {
  Integers row_writes(rows, 0);
  Integers slot_writes(schedule.slots, 0);
  Integers slot_reads(schedule.slots, 0);
  Integers merged_into(schedule.slots, -1);
  for (const MergeRow& merge : schedule.merges) {
    ++row_writes.at(merge.row);
    for (int32_t slot = merge.first_slot; slot < merge.first_slot + merge.slots; ++slot) {
      ++slot_reads.at(slot);
      merged_into[slot] = merge.row;
    }
  }
  for (const WorkItem& item : schedule.items) {
    for (const TileQuery& query : queries_of(schedule, item)) {
      if (query.first_slot == TileQuery::kFinal) {
        ++row_writes.at(query.row);
        continue;
      }
      const int32_t slot = query.first_slot + item.split;
      ++slot_writes.at(slot);
      if (merged_into[slot] != query.row) {
        return AssertionFailure() << "a state of row " << query.row << " goes to row " << merged_into[slot];
      }
    }
  }
  for (const AssertionResult& outcome :
       {all_once(row_writes, "the write of row"), all_once(slot_writes, "the write of state"),
        all_once(slot_reads, "the merge of state")}) {
    if (!outcome) return outcome;
  }
  return AssertionSuccess();
}

AssertionResult enumerates_tasks_once(const Schedule& schedule, const Heads& heads,
                                      const MachineModel& machine) {
  std::map<std::pair<int32_t, int32_t>, int32_t> item_numbers;
  for (int32_t index = 0; index < std::ssize(schedule.items); ++index) {
    item_numbers[{schedule.items[index].first_query, schedule.items[index].split}] = index;
  }
  Integers runs(schedule.items.size() * heads.q_heads, 0);
  const ScheduleView view = schedule.view();
  for (int32_t index = 0; index < view.tasks; ++index) {
    const Task task = view.task(index);
    if (task.rows() < 1 || task.rows() > machine.widest_tile()) {
      return AssertionFailure() << "task " << index << " has " << task.rows() << " rows";
    }
    const int32_t item = item_numbers.at({task.item.first_query, task.item.split});
    for (int32_t head = task.slice.first_head; head < task.slice.first_head + task.slice.heads; ++head) {
      if (head / (heads.q_heads / heads.kv_heads) != task.slice.kv_head) {
        return AssertionFailure() << "head " << head << " reads KV head " << task.slice.kv_head;
      }
      ++runs.at(item * heads.q_heads + head);
    }
  }
  return all_once(runs, "(item, head)");
}

}  // namespace cascadekv::test
