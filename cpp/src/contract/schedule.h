// The plan format: plain data that the planner writes and every back end reads.
#pragma once

#include <vector>

#include "cascadekv/tensor.h"
#include "contract/common.h"

namespace cascadekv {

/// A tile of queries against a range of keys. Key j is slot j % page_size of pages[first_page + j /
/// page_size]. Items name no head: a task is one item for one head slice.
struct alignas(16) WorkItem {
  int32_t first_query;  ///< Into Schedule::queries.
  int32_t queries;
  int32_t first_page;  ///< Into Schedule::pages.
  int32_t key_begin;
  int32_t key_end;  ///< Above key_begin. Slots outside the range may hold anything, NaN included.
  int32_t split;    ///< Which of its tile's key ranges this is.
  /// Items [band_begin, band_begin + band_size) begin at the same key, so their tasks run head by head.
  int32_t band_begin;
  int32_t band_size;
};

/// One query of a tile. Keys are numbered as in the tile's items.
struct TileQuery {
  static constexpr int32_t kFinal = -1;

  int32_t row;  ///< Of q and the output.
  int32_t visible_begin;
  int32_t visible_end;
  int32_t request_end;  ///< Past the request's last key, which is where a mask ends.
  /// An item writes partial state first_slot + split. kFinal: it is the row's only item and writes the
  /// output.
  int32_t first_slot;
  int32_t request;   ///< Its index in the batch.
  int32_t position;  ///< Of the query itself, so key j lies j - position tokens from it.
};

/// An output row that is the merge of consecutive partial states. With none, it is the empty state.
struct MergeRow {
  int32_t row;
  int32_t first_slot;
  int32_t slots;
};

/// Query heads [first_head, first_head + heads), all of which read `kv_head`.
struct HeadSlice {
  int32_t kv_head;
  int32_t first_head;
  int32_t heads;
};

struct Heads {
  int32_t q_heads;
  int32_t kv_heads;
  int32_t qk_dim;  ///< Of Q and K.
  int32_t v_dim;   ///< Of V and the output.
  DType dtype;
  DType kv_dtype;
  /// A task's bits may depend on its own rows and keys alone: not on page ids, other tasks or the workers.
  bool is_invariant = false;

  [[nodiscard]] constexpr int32_t group() const { return q_heads / kv_heads; }
  /// Of K and V, for one token and one head.
  [[nodiscard]] constexpr int32_t bytes_per_key() const { return (qk_dim + v_dim) * size_of(kv_dtype); }
  bool operator==(const Heads&) const = default;
};

/// A slice is a whole GQA group, unless the group is wider than the widest tile.
/// Row t of a task is head t % heads of the tile's query t / heads.
struct HeadSlicing {
  int32_t group = 1;
  int32_t per_group = 1;
  int32_t width = 1;
  int32_t count = 1;

  HeadSlicing() = default;
  HeadSlicing(const Heads& heads, int32_t tile_rows)
      : group(heads.group()),
        per_group(ceil_div(group, tile_rows)),
        width(ceil_div(group, per_group)),
        count(heads.kv_heads * per_group) {}

  CASCADEKV_HOST_DEVICE HeadSlice operator[](int32_t index) const {
    const auto [kv_head, part] = divide(index, per_group);
    const int32_t skipped = part * width;
    return {kv_head, kv_head * group + skipped, group - skipped < width ? group - skipped : width};
  }
};

struct Task {
  WorkItem item;
  HeadSlice slice;

  [[nodiscard]] CASCADEKV_HOST_DEVICE int32_t rows() const { return item.queries * slice.heads; }
};

/// A schedule where a back end can read it.
struct ScheduleView {
  const WorkItem* items;
  const TileQuery* queries;
  const int32_t* pages;
  int32_t page_size;
  int32_t tasks;
  HeadSlicing slicing;

  /// Workers take tasks in the order of `index`.
  [[nodiscard]] CASCADEKV_HOST_DEVICE Task task(int32_t index) const {
    const WorkItem nearby = items[divide(index, slicing.count).quotient];
    const auto [slice, member] = divide(index - nearby.band_begin * slicing.count, nearby.band_size);
    return {nearby.band_size == 1 ? nearby : items[nearby.band_begin + member], slicing[slice]};
  }
};

/// A schedule's last items, which are within the machine's limits for short ones. Each is a band of its own.
struct ShortItems {
  int32_t count = 0;
  int32_t early = 0;  ///< About this many should start between the other items.
};

/// How many of each thing a schedule has, or may have.
struct ScheduleSize {
  int32_t items = 0;
  int32_t queries = 0;
  int32_t pages = 0;
  int32_t merges = 0;
  int32_t slots = 0;

  [[nodiscard]] bool fits_in(const ScheduleSize& room) const {
    return items <= room.items && queries <= room.queries && pages <= room.pages && merges <= room.merges &&
           slots <= room.slots;
  }
};

struct Schedule {
  std::vector<WorkItem> items;  ///< In the order in which they should start.
  std::vector<TileQuery> queries;
  std::vector<int32_t> pages;
  std::vector<MergeRow> merges;
  int32_t page_size = 1;
  int32_t slots = 0;  ///< Partial states: float32 [slots, q_heads, dim], with LSE [slots, q_heads].
  ShortItems short_items;
  HeadSlicing slicing;

  [[nodiscard]] ScheduleSize size() const {
    const auto count = [](const auto& entries) { return static_cast<int32_t>(entries.size()); };
    return {count(items), count(queries), count(pages), count(merges), slots};
  }
  [[nodiscard]] ScheduleView view() const {
    return {items.data(), queries.data(), pages.data(), page_size, size().items * slicing.count, slicing};
  }
};

}  // namespace cascadekv
