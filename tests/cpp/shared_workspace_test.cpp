// When plans share a workspace, and when it is freed.
#include "backends/shared_workspace.h"

#include <gtest/gtest.h>

#include <new>
#include <vector>

namespace cascadekv::test {
namespace {

class Workspace : public testing::Test {
 protected:
  /// Returns what the plan holds afterwards.
  std::shared_ptr<void> run_plan(size_t bytes) {
    const auto allocate = [&](size_t size) {
      if (size > largest_block) throw std::bad_alloc();
      live_bytes += size;
      return std::shared_ptr<void>(this, [this, size](void*) { live_bytes -= size; });
    };
    return workspace_.lease(bytes, allocate).retained;
  }

  size_t live_bytes = 0;
  size_t largest_block = SIZE_MAX;

 private:
  SharedWorkspace workspace_;
};

TEST_F(Workspace, LastsAsLongAsAnyPlanThatFillsHalfOfIt) {
  std::vector plans{run_plan(1000), run_plan(1000), run_plan(500), run_plan(10), run_plan(0)};
  for (int dropped = 0; dropped < 3; ++dropped) {
    EXPECT_EQ(live_bytes, 1000);
    plans[dropped] = nullptr;
  }
  EXPECT_EQ(live_bytes, 0);
}

TEST_F(Workspace, PlansOfRisingSizesEndUpInOneBlock) {
  std::vector<std::shared_ptr<void>> plans;
  for (size_t bytes = 10; bytes <= 1000; bytes += 10) plans.push_back(run_plan(bytes));
  EXPECT_LE(live_bytes, 3 * 1500);
  for (size_t index = 0; index < plans.size(); ++index) plans[index] = run_plan(10 * (index + 1));
  EXPECT_GE(live_bytes, 1000);
  EXPECT_LE(live_bytes, 1500);
}

TEST_F(Workspace, NearTheLimitItTakesNoSpareRoomAndAFailureChangesNothing) {
  largest_block = 1100;
  std::shared_ptr<void> plan = run_plan(1000);
  plan = run_plan(1100);
  EXPECT_EQ(live_bytes, 1100);
  EXPECT_THROW(run_plan(1101), std::bad_alloc);
  const std::shared_ptr<void> other = run_plan(1100);
  EXPECT_EQ(live_bytes, 1100);
}

}  // namespace
}  // namespace cascadekv::test
