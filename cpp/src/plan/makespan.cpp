#include "plan/makespan.h"

#include <algorithm>
#include <functional>

namespace cascadekv::planner {
namespace {

/// The simulation stops after this many tasks for each worker. The rest are short, and taken to spread
/// evenly, except that the last worker ends this fraction of a task later than the average one.
constexpr int64_t kSimulatedWaves = 6;
constexpr double kLastTaskOverhang = 0.5;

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
      if (placed >= kSimulatedWaves * workers) {
        return std::max(queue.front().free_at, total / workers + kLastTaskOverhang * cost);
      }
      const EqualWorkers busy{queue.back().free_at + cost, std::min(left, queue.back().count)};
      left -= busy.count;
      placed += busy.count;
      queue.back().count -= busy.count;
      if (queue.back().count == 0) queue.pop_back();
      const auto place =
          std::ranges::lower_bound(queue, busy.free_at, std::greater{}, &EqualWorkers::free_at);
      if (place != queue.end() && place->free_at == busy.free_at) {
        place->count += busy.count;
      } else {
        queue.insert(place, busy);
      }
    }
  }
  return queue.front().free_at;
}

}  // namespace cascadekv::planner
