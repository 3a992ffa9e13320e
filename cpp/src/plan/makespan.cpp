#include "plan/makespan.h"

#include <algorithm>
#include <functional>

namespace cascadekv::planner {
namespace {

/// After this many tasks for each worker, the rest are small enough to treat as a fluid.
constexpr int64_t kSimulatedWaves = 6;

struct EqualWorkers {
  double free_at;
  int64_t count;
};

}  // namespace

double predict_makespan(std::vector<EqualTasks>& tasks, int32_t workers) {
  std::ranges::sort(tasks, std::greater{}, &EqualTasks::cost);
  double total = 0;
  for (const EqualTasks& equal : tasks) total += equal.cost * static_cast<double>(equal.count);

  std::vector<EqualWorkers> queue{{0, workers}};  // The first to be free is at the back.
  int64_t placed = 0;
  for (auto [cost, left] : tasks) {
    while (left > 0) {
      if (placed >= kSimulatedWaves * workers)
        return std::max(queue.front().free_at, total / workers + cost / 2);
      const EqualWorkers taking{queue.back().free_at + cost, std::min(left, queue.back().count)};
      left -= taking.count;
      placed += taking.count;
      queue.back().count -= taking.count;
      if (queue.back().count == 0) queue.pop_back();
      const auto place =
          std::ranges::lower_bound(queue, taking.free_at, std::greater{}, &EqualWorkers::free_at);
      if (place != queue.end() && place->free_at == taking.free_at) {
        place->count += taking.count;
      } else {
        queue.insert(place, taking);
      }
    }
  }
  return queue.front().free_at;
}

}  // namespace cascadekv::planner
