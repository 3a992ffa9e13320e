#include "backends/cuda/backward_tasks.h"

#include <functional>
#include <utility>

namespace cascadekv::cuda {
namespace {

/// No task is longer than a worker's share of all the work, divided by this.
constexpr int64_t kTasksPerWorker = 3;
/// A shorter task would spend more time on its slot than on its steps.
constexpr int64_t kMinTaskSteps = 16;

class KeyTaskPlanner {
 public:
  KeyTaskPlanner(std::span<const TreeToken> tokens, int32_t window, const Heads& heads,
                 const BackwardShape& shape)
      : tokens_(tokens), window_(window), heads_(heads), shape_(shape) {}

  KeyTasks plan(int32_t workers) {
    int64_t all_steps = 0;
    for (int32_t key = 0; key < std::ssize(tokens_); key += shape_.rows()) {
      all_steps += std::ssize(steps_of(key)) - 1;
    }
    const int64_t share = all_steps * heads_.kv_heads * shape_.key_slices() / workers;
    const int64_t most_steps =
        std::max(share / kTasksPerWorker, ceil_div<int64_t>(kMinTaskSteps, heads_.group()));
    for (int32_t key = 0; key < std::ssize(tokens_); key += shape_.rows()) add_tile(key, most_steps);

    std::ranges::stable_sort(by_steps_, std::greater{}, &std::pair<int64_t, KeyTask>::first);
    for (const auto& [steps, task] : by_steps_) planned_.tasks.push_back(task);
    return std::move(planned_);
  }

 private:
  /// The first query of each step that one head takes over a tile, and then the end of the last.
  [[nodiscard]] std::vector<int32_t> steps_of(int32_t first_key) const {
    const auto end = static_cast<int32_t>(std::min<size_t>(first_key + shape_.rows(), tokens_.size()));
    const TreeTile tile(tokens_.data(), first_key, end, window_);
    std::vector<int32_t> bounds;
    for (int32_t query = first_key; query < tile.subtree_end;
         query = tile.query_from(query + shape_.columns)) {
      bounds.push_back(query);
    }
    bounds.push_back(tile.subtree_end);
    return bounds;
  }

  void add_tile(int32_t first_key, int64_t most_steps) {
    const std::vector<int32_t> bounds = steps_of(first_key);
    const int64_t steps = std::ssize(bounds) - 1;
    const int64_t pieces = ceil_div(steps, most_steps);
    const bool has_slots = pieces > 1 || steps * heads_.group() * shape_.columns > kBackwardSpanRows;
    if (has_slots) planned_.sums.push_back({first_key, planned_.slots, static_cast<int32_t>(pieces)});
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const int64_t begin = steps * piece / pieces;
      const int64_t end = steps * (piece + 1) / pieces;
      const int32_t slot = has_slots ? planned_.slots++ : KeyTask::kNoSlot;
      by_steps_.emplace_back(end - begin, KeyTask{first_key, bounds[begin], bounds[end], slot});
    }
  }

  std::span<const TreeToken> tokens_;
  int32_t window_;
  Heads heads_;
  BackwardShape shape_;
  std::vector<std::pair<int64_t, KeyTask>> by_steps_;
  KeyTasks planned_;
};

}  // namespace

KeyTasks plan_key_tasks(std::span<const TreeToken> tokens, int32_t window, const Heads& heads,
                        const BackwardShape& shape, int32_t workers) {
  return KeyTaskPlanner(tokens, window, heads, shape).plan(workers);
}

std::vector<int32_t> chain_begins(std::span<const TreeToken> tokens) {
  std::vector<int32_t> begins(tokens.size());
  for (int32_t index = 0; index < std::ssize(tokens); ++index) {
    begins[index] = index > 0 && tokens[index].previous == index - 1 ? begins[index - 1] : index;
  }
  return begins;
}

}  // namespace cascadekv::cuda
