// The least that reaches every kernel on every launch plan: what ThreadSanitizer has time for.

#include "common/tuning.h"
#include "ops/adjusted_calls.h"
#include "ops/verify.h"
#include "support/backend_test.h"
#include "support/overridden_thresholds.h"

namespace moegraph::test {
namespace {

constexpr detail::Tuning kTuning;

class Plans : public BackendTest {
 protected:
  // Plain, with groups, and with forced ids.
  template <class Check>
  void for_each_gating(std::int64_t rows, std::int64_t experts, const Check& check) {
    GateProblem problem = contiguous(GateProblem::random(random, rows, experts, 4));
    check(problem);
    problem.settings.groups = 4;
    problem.settings.top_groups = 2;
    check(problem);
    for (int i = 0; i < rows * 4; ++i) problem.settings.forced_ids.push_back(i % experts);
    check(problem);
  }

  // A row for each route: greedy, plain, the shortlist, top-k by an exact cut, top-p by rejection
  // and by its exact fallback, and a flat row that overflows the shortlist.
  AdjustedProblem on_every_route(std::int64_t columns) {
    AdjustedProblem problem = AdjustedProblem::random(random, 7, columns);
    problem.base.filters = {
        {.temperature = 0}, {},           {1, 50, 0.8F, 0.01F}, {1, 300, 0.9F}, {.top_p = 0.9F},
        {1, 0, 1e-3F},      {.top_k = 50}};
    problem.base.logits = random.normals(6 * columns, 0.5F);
    problem.base.logits.resize(7 * columns, 1);
    problem.top_count = 5;
    return problem;
  }

  Random random{11};
};
MOEGRAPH_TEST_ON_GPUS(Plans);

// 4, 8 and 16 keys a lane, and the row in shared memory.
constexpr std::array kExpertCounts{64, 256, 512, 600};

TEST_P(Plans, OfGate) {
  const auto check = [&](const GateProblem& problem) { verify(*this, problem); };
  for (const int experts : kExpertCounts) for_each_gating(9, experts, check);
  for_each_gating(kTuning.gate_warp_per_row_up_to + 1, 16, check);
}

// Two and four rows a warp.
TEST_P(Plans, OfLargeBatches) {
  const OverriddenThresholds overridden(
      {{"gate_warp_per_row_up_to", 0}, {"route_warps_per_block", 2}});
  for (const int experts : {128, 256, 512}) {
    for (const int rows : {2, 11}) {
      for_each_gating(rows, experts, [&](const GateProblem& problem) { verify(*this, problem); });
      const GateProblem problem = contiguous(GateProblem::random(random, rows + 1, experts, 4));
      verify_route(*this, problem, contiguous(alignment_for(random, problem)));
    }
  }
}

// One block, a cluster, a second round, and two launches.
TEST_P(Plans, OfAlign) {
  for (const int pairs :
       {200, 2 * kTuning.align_pairs_per_block, kTuning.align_one_launch_up_to_pairs,
        kTuning.align_one_launch_up_to_pairs + 8}) {
    AlignProblem problem = AlignProblem::random(random, pairs / 8, 40, 8);
    problem.layout = Layout::kMisaligned;
    if (pairs < kTuning.align_one_launch_up_to_pairs) verify(*this, problem);
    problem.dtype = DType::kInt64;
    verify(*this, contiguous(problem));
  }
  verify(*this, AlignProblem::random(random, 20, 1100, 8));  // more experts than threads
}

TEST_P(Plans, OfRoute) {
  for (const Layout layout : {Layout::kContiguous, Layout::kMisaligned}) {
    const auto check = [&](const GateProblem& problem) {
      AlignProblem aligning = alignment_for(random, problem);
      aligning.layout = layout;
      verify_route(*this, problem, aligning);
    };
    for (const int experts : kExpertCounts)
      for_each_gating(layout == Layout::kContiguous ? 20 : 3, experts, check);
    check(contiguous(GateProblem::random(random, kTuning.route_cluster_up_to_rows + 1, 16, 4)));
  }
}

TEST_P(Plans, OfSample) {
  for (const int columns : {701, 2 * kTuning.sample_tokens_per_block + 8}) {
    AdjustedProblem problem = on_every_route(columns);
    problem.base.layout = columns % 8 == 0 ? Layout::kContiguous : Layout::kMisaligned;
    verify(*this, problem.base);
    for (const LogprobsOf of : {LogprobsOf::kRaw, LogprobsOf::kProcessed}) {
      problem.logprobs_of = of;
      Rig cpu;
      EXPECT_EQ(details_of(*this, problem), details_of(cpu, problem));
    }
  }
}

}  // namespace
}  // namespace moegraph::test
