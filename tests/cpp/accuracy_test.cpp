// The accuracy checks must notice a wrong result, or every other test is idle.
#include "support/accuracy.h"

#include "support/problem.h"

namespace cascadekv::test {
namespace {

constexpr HeadShape kHeads{16, 4, 64, DType::float32};

TEST(AccuracyChecks, NoticeOneLostKey) {
  Random random("lost key");
  Problem problem = Problem::normal(shared_prefix(256, {9, 9}, 1, 16, random), kHeads, random);
  const Oracle oracle = problem.oracle();
  for (const Bound bound : {Bound::per_vector(DType::float16, 64), Bound::per_element(DType::float16)}) {
    problem.scenario.tables[0].lengths[1] = 265;
    EXPECT_TRUE(matches(problem.run_paged(), oracle, bound));
    problem.scenario.tables[0].lengths[1] = 264;
    EXPECT_FALSE(matches(problem.run_paged(), oracle, bound));
  }
}

TEST(AccuracyChecks, NoticeOneWrongElementEvenWhenSampling) {
  Random random("wrong element");
  const Problem problem = Problem::normal(dense_scenario(20, 50), kHeads, random);
  const Oracle oracle = problem.oracle();
  const Bound bound = Bound::per_vector(kHeads.dtype, kHeads.head_dim);
  const Route good{"good", problem.run_dense()};
  EXPECT_TRUE(routes_match({good, good}, oracle, bound, false));
  for (const double error : {0.01, kInf, kNan}) {
    for (const bool spoils_lse : {false, true}) {
      const Route bad{"bad", problem.run_dense()};
      const Tensor vector = select(select(spoils_lse ? bad.result.lse : bad.result.out, 0, 31), 0, 5);
      set(vector, {}, get(vector, {}) + error);
      EXPECT_FALSE(matches(bad.result, oracle, bound));
      EXPECT_FALSE(matches(bad.result, oracle, Bound::per_element(kHeads.dtype)));
      EXPECT_FALSE(routes_match({good, bad}, oracle, bound, false));
      EXPECT_FALSE(routes_match({bad, good}, oracle, bound, false));
    }
  }
}

}  // namespace
}  // namespace cascadekv::test
