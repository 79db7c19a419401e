#include "ops/verify.h"
#include "support/backend_test.h"

namespace moegraph::test {
namespace {

class Route : public BackendTest {
 protected:
  void check(const GateProblem& gating) {
    verify_route(*this, gating, alignment_for(random, gating));
  }

  std::int64_t launches(std::int64_t rows, std::int64_t experts) {
    const GateProblem gating = GateProblem::random(random, rows, experts, 8);
    const GateCall gate_half(*this, gating);
    const AlignCall align_half(*this, alignment_for(random, gating));
    synchronize();
    const std::int64_t before = kernels_launched().value_or(0);
    launch_route(gate_half, align_half);
    synchronize();
    return kernels_launched().value_or(0) - before;
  }

  Random random{3};
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Route);

TEST_P(Route, IsGateThenAlignAtDecodeSizes) {
  for (const int experts : {8, 60, 256, 384, 513, 4096}) {
    for (const int rows : {1, 7, 32, 33, 100}) {
      check(GateProblem::random(random, rows, experts, pick(random, Ints{1, 2, 8})));
    }
  }
  check(GateProblem::random(random, 40, 128, 64));
}

TEST_P(Route, IsGateThenAlignAtPrefillSizes) {
  for (const int rows : {256, 257, 1000, 2100}) {
    for (const int experts : {8, 128}) check(GateProblem::random(random, rows, experts, 4));
  }
  check(GateProblem::random(random, 9000, 16, 8));
  check(GateProblem::random(random, 300, 1024, 8));
}

TEST_P(Route, TakesGroupsAndForcedIds) {
  for (const int rows : {3, 70, 400}) {
    for (const int experts : {256, 120}) {
      GateProblem problem = GateProblem::random(random, rows, experts, 8);
      problem.settings.groups = 8;
      problem.settings.top_groups = 4;
      check(problem);
      for (int i = 0; i < rows * 8; ++i) {
        problem.settings.forced_ids.push_back(random.integer(-1, experts));
      }
      check(problem);
    }
  }
}

TEST_P(Route, TakesNoRows) { check({.settings = {.experts = 8, .k = 2}}); }

TEST_P(Route, LaunchesOnceAtDecodeSizesAndTwiceAtPrefillSizes) {
  if (!emulated()) GTEST_SKIP() << "only the emulator counts launches";
  for (const int experts : {8, 128, 384}) {
    for (const int rows : {1, 8, 32}) EXPECT_EQ(launches(rows, experts), 1) << rows << " rows";
  }
  EXPECT_EQ(launches(2048, 128), 2);
  EXPECT_EQ(launches(9000, 16), 2);
}

}  // namespace
}  // namespace moegraph::test
