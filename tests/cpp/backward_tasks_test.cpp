// The host's plan for the tensor-core backward pass. It needs no GPU.
#ifdef CASCADEKV_WITH_CUDA
#include "backends/cuda/backward_tasks.h"

#include <gtest/gtest.h>

#include <map>

#include "plan/token_tree.h"

namespace cascadekv::test {
namespace {

using cuda::KeyTask;
using Integers = std::vector<int32_t>;

constexpr cuda::BackwardShape kShape{128, 128, 64, 128};
constexpr int32_t kWorkers = 132;

std::vector<TreeToken> prompt_with_completions(int32_t prompt, int32_t count, int32_t completion) {
  Integers lengths(1 + count, completion);
  Integers parents(1 + count, 0);
  lengths[0] = prompt;
  parents[0] = -1;
  return planner::TokenTree(lengths, parents).depth_first_tokens();
}

cuda::KeyTasks plan_for(const std::vector<TreeToken>& tokens, int32_t kv_heads, int32_t window = kMaxCount) {
  return cuda::plan_key_tasks(
      tokens, window, {4 * kv_heads, kv_heads, 128, 128, DType::float16, DType::float16}, kShape, kWorkers);
}

TEST(BackwardTasks, TheTasksOfATileCoverItsQueriesOnceWithASlotEach) {
  const std::vector<TreeToken> tokens = prompt_with_completions(1000, 16, 700);
  const cuda::KeyTasks planned = plan_for(tokens, 1);
  EXPECT_GT(planned.tasks.size(), kWorkers);
  std::map<int32_t, std::map<int32_t, KeyTask>> by_tile;
  for (const KeyTask& task : planned.tasks) by_tile[task.first_key][task.query_begin] = task;
  ASSERT_EQ(by_tile.size(), ceil_div<size_t>(tokens.size(), kShape.rows));
  for (const auto& [first_key, tasks] : by_tile) {
    const auto sum = std::ranges::find(planned.sums, first_key, &cuda::KeySum::first_key);
    const bool has_slots = sum != planned.sums.end();
    ASSERT_EQ(tasks.size(), has_slots ? sum->slots : 1);
    int32_t query = first_key;
    int32_t slot = has_slots ? sum->first_slot : KeyTask::kNoSlot;
    for (const auto& [begin, task] : tasks) {
      EXPECT_EQ(std::pair(begin, task.slot), std::pair(query, slot++));
      query = task.query_end;
    }
    const auto end = static_cast<int32_t>(std::min<size_t>(first_key + kShape.rows, tokens.size()));
    EXPECT_EQ(query, TreeTile(tokens.data(), first_key, end, kMaxCount).subtree_end);
  }
}

TEST(BackwardTasks, SlotsAreAtMostLinearInTheTokens) {
  // Splitting for balance takes a few slots for each worker, however large the tree.
  EXPECT_LE(8 * plan_for(prompt_with_completions(2048, 16, 512), 8).slots, 6 * kWorkers);
  EXPECT_EQ(plan_for(prompt_with_completions(100000, 0, 0), 8, 4096).slots, 0);
  const int32_t slots = plan_for(prompt_with_completions(100000, 0, 0), 8).slots;
  EXPECT_GT(slots, 0);  // Its sums are longer than a span.
  EXPECT_LE(slots, 100000 / kShape.rows);
}

TEST(BackwardTasks, AChainEndsWhereALaterChildBegins) {
  EXPECT_EQ(cuda::chain_begins(prompt_with_completions(2, 2, 2)), (Integers{0, 0, 0, 0, 4, 4}));
}

}  // namespace
}  // namespace cascadekv::test
#endif
