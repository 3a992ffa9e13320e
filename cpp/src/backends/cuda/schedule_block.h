// How a schedule lies in its block of device memory.
#pragma once

#include <array>

#include "backends/cuda/launchers.h"
#include "backends/cuda/uploader.h"

namespace cascadekv::cuda {

/// The pages come last, so their number moves nothing else.
struct Offsets {
  static constexpr size_t kAlignment = 256;

  explicit Offsets(const ScheduleSize& size)
      : queries(after(items, size.items * sizeof(WorkItem))),
        merges(after(queries, size.queries * sizeof(TileQuery))),
        pages(after(merges, size.merges * sizeof(MergeRow))),
        end(after(pages, size.pages * sizeof(int32_t))) {}

  static size_t after(size_t offset, size_t bytes) { return round_up(offset + bytes, kAlignment); }

  size_t header = 0;
  size_t counters = sizeof(PlanHeader);
  size_t items = kAlignment;
  size_t queries;
  size_t merges;
  size_t pages;
  size_t end;
};

/// The bytes to write into a block. It refers to the schedule.
class ScheduleSections {
 public:
  ScheduleSections(const Schedule& schedule, const Offsets& offsets)
      : header_{PlanHeader{.tasks = schedule.view().tasks,
                           .merges = schedule.size().merges,
                           .short_items = schedule.short_items}},
        list_{section(offsets.header, header_),         section(offsets.counters, counters_),
              section(offsets.items, schedule.items),   section(offsets.queries, schedule.queries),
              section(offsets.merges, schedule.merges), section(offsets.pages, schedule.pages)} {}
  ScheduleSections(const ScheduleSections&) = delete;
  ScheduleSections& operator=(const ScheduleSections&) = delete;

  [[nodiscard]] std::span<const Section> list() const { return list_; }

 private:
  template <typename Entries>
  static Section section(size_t offset, const Entries& entries) {
    return {offset, std::as_bytes(std::span(entries))};
  }

  std::array<PlanHeader, 1> header_;
  std::array<TaskCounters, 1> counters_{};
  std::array<Section, 6> list_;
};

}  // namespace cascadekv::cuda
