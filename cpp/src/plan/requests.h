// The requests of a batch. The causal mask and the sliding window become one interval of keys for each query.
#pragma once

#include <algorithm>
#include <vector>

#include "cascadekv/attention.h"
#include "contract/common.h"

namespace cascadekv::planner {

/// Half open: [begin, end).
struct Interval {
  int32_t begin = 0;
  int32_t end = 0;

  [[nodiscard]] bool empty() const { return end <= begin; }
  [[nodiscard]] int32_t size() const { return std::max(0, end - begin); }
  [[nodiscard]] Interval within(Interval bounds) const {
    return {std::max(begin, bounds.begin), std::min(end, bounds.end)};
  }
};

struct Request {
  int32_t first_row;  ///< Of q and the output.
  int32_t queries;
  int32_t length;
  int32_t first_key;  ///< Its queries together see [first_key, length). With no queries, it is `length`.

  [[nodiscard]] bool is_idle() const { return first_key == length; }
  [[nodiscard]] int32_t position_of(int32_t query) const { return length - queries + query; }
};

struct Requests {
  std::vector<Request> list;
  int32_t rows = 0;
  int32_t page_size = 1;
  bool causal = false;
  int32_t window = 0;  ///< 0 for no sliding window.

  /// The positions that a query attends to.
  [[nodiscard]] Interval visible(const Request& request, int32_t query) const {
    const int32_t position = request.position_of(query);
    return {window == 0 ? 0 : std::max(0, position - window + 1), causal ? position + 1 : request.length};
  }
};

/// Validates everything about a batch except its page ids. Throws ValueError.
Requests read_requests(const Batch& batch, const PlanOptions& options);

}  // namespace cascadekv::planner
