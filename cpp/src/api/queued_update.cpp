#include "api/queued_update.h"

#include <algorithm>
#include <limits>

#include "api/views.h"

namespace cascadekv {
namespace {

/// Dead entries may hold anything, so a value past 32 bits becomes one that is refused only if it is read.
int32_t saturated(int64_t value) {
  using Limits = std::numeric_limits<int32_t>;
  return static_cast<int32_t>(std::clamp<int64_t>(value, Limits::min(), Limits::max()));
}

/// The rows back to back: in place if they lie so, and otherwise in `copy`.
std::span<const int32_t> packed_pages(const BlockTableView& table, std::vector<int32_t>& copy) {
  const size_t entries = static_cast<size_t>(table.requests) * table.columns;
  if (!table.pages.is_64_bit && table.row_stride == table.columns) {
    return {static_cast<const int32_t*>(table.pages.data), entries};
  }
  copy.reserve(entries);
  for (int32_t request = 0; request < table.requests; ++request) {
    for (int32_t column = 0; column < table.columns; ++column) {
      copy.push_back(saturated(table.pages[request * table.row_stride + column]));
    }
  }
  return copy;
}

}  // namespace

BlockTableView checked_block_table(Call& call, const Tensor& block_table, const Tensor& lengths) {
  if (call.device().kind == DeviceKind::vulkan) {
    call.fail("a plan on Vulkan takes its tables from the host; call update");
  }
  call.indices({"block_table", block_table}, {{"requests"}, {"pages"}});
  const int32_t requests = call.extent({"block_table", block_table}, 0);
  const int32_t columns = call.extent({"block_table", block_table}, 1, kMaxCount / std::max(1, requests));
  call.indices({"lengths", lengths}, {{"requests", requests}});
  const int64_t row_stride = requests > 1 && columns > 0 ? block_table.strides[0] : columns;
  if (row_stride < columns) {
    call.fail("block_table has stride ", row_stride, " on its first axis, expected at least ", columns,
              "; pass a contiguous copy");
  }
  return {index_view(block_table), index_view(lengths), requests, columns, row_stride};
}

Schedule QueuedUpdate::plan(const BlockTableView& table) {
  try {
    planned_ = make_plan(table);
  } catch (const std::exception& error) {
    error_.keep(error.what());
    has_failed_ = true;
  }
  return std::move(planned_.schedule);
}

planner::Planned QueuedUpdate::make_plan(const BlockTableView& table) const {
  std::vector<int32_t> indptr(table.requests + 1);
  std::vector<int32_t> lengths(table.requests);
  for (int32_t request = 0; request < table.requests; ++request) {
    indptr[request + 1] = indptr[request] + table.columns;
    if (terms_.q_lens[request] > 0) lengths[request] = saturated(table.lengths[request]);
  }
  std::vector<int32_t> copy;
  const Batch batch{PageTable{indptr, packed_pages(table, copy), lengths, terms_.page_size}, terms_.q_lens};
  planner::Planned planned =
      planner::make_plan(batch, terms_.options, terms_.heads, terms_.machine, terms_.room);
  if (const auto excess = planned.demands.excess_over(terms_.pool_pages)) throw ValueError(*excess);
  return planned;
}

}  // namespace cascadekv
