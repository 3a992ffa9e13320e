#include "plan/ragged.h"

#include <numeric>

#include "cascadekv/errors.h"
#include "contract/text.h"

namespace cascadekv::planner {
namespace {

/// Where each request's keys begin, and then their total.
std::vector<int32_t> first_tokens(const Ragged& ragged) {
  std::vector<int32_t> firsts{0};
  for (const int32_t length : ragged.lengths) {
    if (length < 0) {
      throw ValueError(text("table.lengths[", firsts.size() - 1, "] is ", length, ", expected >= 0"));
    }
    if (length > kMaxCount - firsts.back()) {
      throw ValueError(text("table.lengths add up to more than the limit of ", kMaxCount, " tokens"));
    }
    firsts.push_back(firsts.back() + length);
  }
  return firsts;
}

std::vector<int32_t> counting_to(size_t end) {
  std::vector<int32_t> numbers(end);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

Planned plan_ragged(const Ragged& ragged, std::optional<std::span<const int32_t>> q_lens, PlanOptions options,
                    const Heads& heads, const MachineModel& machine, std::optional<ScheduleSize> room) {
  const std::vector<int32_t> firsts = first_tokens(ragged);
  options.share = Share::off;
  Planned planned;
  if (options.capacity || heads.is_invariant) {
    // In one page, a kernel's steps would depend on where the request begins. A capacity counts pages.
    const std::vector<int32_t> tokens = counting_to(firsts.back());
    planned =
        make_plan({PageTable{firsts, tokens, ragged.lengths, 1}, q_lens}, options, heads, machine, room);
  } else {
    const std::vector<int32_t> indptr = counting_to(firsts.size());
    const std::vector<int32_t> page_zero(ragged.lengths.size(), 0);
    Forest forest = make_forest({PageTable{indptr, page_zero, ragged.lengths, kWholeArray}, q_lens}, options);
    for (Node& node : forest.nodes) node.origin = -firsts[node.source];
    planned = schedule_forest(forest, options.share, options.num_splits, heads, machine);
  }
  planned.demands.unpaged_tokens = firsts.back();
  return planned;
}

}  // namespace cascadekv::planner
