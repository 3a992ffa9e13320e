#include "backends/cuda/backward_tasks.h"

#include <array>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

namespace cascadekv::cuda {
namespace {

/// The sizes to try for the pieces of a long tile, in a worker's share of all the work.
constexpr std::array kPieceShares{1.0, 0.75, 0.5, 0.33, 0.25};
/// In steps of one head: what a task spends on its keys, and what it spends on a slot.
constexpr int64_t kTaskSteps = 3;
constexpr int64_t kSlotSteps = 4;
constexpr int64_t kMinPieceSteps = 16;
/// Tasks that end at the same query walk back from it in step, so L2 serves all but the first. They start in
/// bands of up to this many.
constexpr std::ptrdiff_t kBandTasks = 16;

/// A KeyTask of any head.
struct Piece {
  KeyTask task;
  int64_t steps;
};

/// The first query of each step that one head takes over a tile of keys, and the end of its queries.
struct Steps {
  int32_t first_key;
  std::vector<int32_t> firsts;
  int32_t end;
};

Steps steps_of(std::span<const TreeToken> tokens, int32_t first_key, int32_t window,
               const BackwardShape& shape) {
  const auto end = static_cast<int32_t>(std::min<size_t>(first_key + shape.rows, tokens.size()));
  const TreeTile tile(tokens.data(), first_key, end, window);
  Steps steps{first_key, {}, tile.subtree_end};
  for (int32_t query = first_key; query < steps.end; query = tile.query_from(query + shape.query_step)) {
    query -= query % shape.query_step;
    steps.firsts.push_back(query);
  }
  steps.end = std::min(steps.end, steps.firsts.back() + shape.query_step);
  return steps;
}

int32_t count_pieces(int64_t steps, int64_t piece_steps) {
  return static_cast<int32_t>(std::max<int64_t>(1, (steps + piece_steps / 2) / piece_steps));
}

/// When the last worker ends, if each takes the longest task that is left.
int64_t makespan(const std::vector<int64_t>& tile_steps, int64_t piece_steps, int32_t group, int32_t copies,
                 int32_t workers) {
  std::vector<int64_t> costs;
  for (const int64_t steps : tile_steps) {
    const int32_t count = count_pieces(steps, piece_steps);
    const int64_t fixed = kTaskSteps + (count > 1 ? kSlotSteps : 0);
    costs.insert(costs.end(), count - 1, fixed + group * piece_steps);
    costs.push_back(fixed + group * (steps - (count - 1) * piece_steps));
  }
  std::ranges::sort(costs, std::greater{});
  std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> ends({}, std::vector<int64_t>(workers));
  int64_t last_end = 0;
  for (const int64_t cost : costs) {
    for (int32_t copy = 0; copy < copies; ++copy) {
      const int64_t end = ends.top() + cost;
      ends.pop();
      ends.push(end);
      last_end = std::max(last_end, end);
    }
  }
  return last_end;
}

/// Cuts from the end, where the tiles of a node agree. The first piece has what is left.
void cut(const Steps& steps, int64_t piece_steps, int32_t step_rows, KeyTasks& planned,
         std::vector<Piece>& pieces) {
  const int64_t all = std::ssize(steps.firsts);
  const int32_t count = count_pieces(all, piece_steps);
  const bool has_slots = count > 1 || all * step_rows > kBackwardSpanRows;
  if (has_slots) planned.sums.push_back({steps.first_key, planned.slots, count});
  for (int64_t later = count - 1, begin = 0; later >= 0; --later) {
    const int64_t end = all - later * piece_steps;
    const int32_t query_end = later == 0 ? steps.end : steps.firsts[end];
    const int32_t slot = has_slots ? planned.slots++ : KeyTask::kNoSlot;
    pieces.push_back({{steps.first_key, steps.firsts[begin], query_end, slot, 0}, end - begin});
    begin = end;
  }
}

/// Band by band, the one with the longest task first.
std::vector<KeyTask> in_order(std::vector<Piece> pieces, int32_t kv_heads) {
  std::ranges::stable_sort(pieces, std::greater{},
                           [](const Piece& piece) { return std::pair(piece.task.query_end, piece.steps); });
  std::vector<std::span<const Piece>> bands;
  for (auto begin = pieces.begin(), end = begin; begin != pieces.end(); begin = end) {
    while (end != pieces.end() && end - begin < kBandTasks && end->task.query_end == begin->task.query_end) {
      ++end;
    }
    bands.emplace_back(begin, end);
  }
  std::ranges::stable_sort(bands, std::greater{}, [](const auto& band) { return band.front().steps; });
  std::vector<KeyTask> tasks;
  for (const auto& band : bands) {
    for (int32_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
      for (const Piece& piece : band) tasks.emplace_back(piece.task).kv_head = kv_head;
    }
  }
  return tasks;
}

}  // namespace

KeyTasks plan_key_tasks(std::span<const TreeToken> tokens, int32_t window, const Heads& heads,
                        const BackwardShape& shape, int32_t workers) {
  std::vector<int64_t> tile_steps;  // The steps themselves are not kept, since their number is quadratic.
  for (int32_t key = 0; key < std::ssize(tokens); key += shape.rows) {
    tile_steps.push_back(std::ssize(steps_of(tokens, key, window, shape).firsts));
  }
  const int32_t copies = heads.kv_heads * shape.key_slices();
  const auto share =
      static_cast<double>(std::reduce(tile_steps.begin(), tile_steps.end())) * copies / workers;
  std::array<int64_t, kPieceShares.size()> sizes{};
  std::ranges::transform(kPieceShares, sizes.begin(), [&](double shares) {
    return std::max(static_cast<int64_t>(shares * share), ceil_div<int64_t>(kMinPieceSteps, heads.group()));
  });
  const int64_t piece_steps = std::ranges::min(
      sizes, {}, [&](int64_t size) { return makespan(tile_steps, size, heads.group(), copies, workers); });
  KeyTasks planned;
  std::vector<Piece> pieces;
  for (int32_t key = 0; key < std::ssize(tokens); key += shape.rows) {
    cut(steps_of(tokens, key, window, shape), piece_steps, heads.group() * shape.query_step, planned, pieces);
  }
  planned.tasks = in_order(std::move(pieces), heads.kv_heads);
  return planned;
}

std::vector<int32_t> chain_begins(std::span<const TreeToken> tokens) {
  std::vector<int32_t> begins(tokens.size());
  for (int32_t index = 0; index < std::ssize(tokens); ++index) {
    begins[index] = index > 0 && tokens[index].previous == index - 1 ? begins[index - 1] : index;
  }
  return begins;
}

}  // namespace cascadekv::cuda
