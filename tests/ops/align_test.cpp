#include "ops/verify.h"
#include "support/backend_test.h"
#include "support/overridden_thresholds.h"

namespace moegraph::test {
namespace {

class Align : public BackendTest {
 protected:
  static reference::Aligned expected(const AlignProblem& problem) {
    return reference::align(problem.ids, problem.settings, problem.padding.mask(problem.rows()));
  }

  void check(const AlignProblem& problem) { verify(*this, problem); }

  Random random{2};
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Align);

TEST_P(Align, MatchesAtDecodeSizes) {
  for (const int experts : {1, 3, 8, 32, 33, 256, 1025, 4096}) {
    for (const auto& [rows, k] : {std::pair{1, 1}, {1, 8}, {5, 3}, {33, 8}, {9, 64}}) {
      check(AlignProblem::random(random, rows, experts, k));
    }
  }
}

TEST_P(Align, MatchesFromOneBlockToTwoLaunches) {
  for (const int experts : {8, 256, 4096}) {
    for (const int rows : {128, 257, 700, 2049, 9001}) {
      check(AlignProblem::random(random, rows, experts, 8));
    }
  }
}

TEST_P(Align, ListsDroppedPairsLastOnRequest) {
  for (const int experts : {2, 256, 4096}) {
    for (const int rows : {1, 40, 1500, 12000}) {
      AlignProblem problem = AlignProblem::random(random, rows, experts, 4);
      problem.settings.pad = Pad::kSkip;
      problem.settings.keep_dropped = true;
      check(problem);
    }
  }
}

TEST_P(Align, OneExpertCanTakeEveryPair) {
  // The last count does not fit in 16 bits.
  for (const int pairs : {32, 5000, 70000}) {
    check({{.experts = 64, .k = 2, .block_size = 16}, Ints(pairs, 63)});
  }
}

// Between two launches, a slot then has no room for a pair's bin beside its rank.
TEST_P(Align, RanksPairsPast16BitsWithinAChunk) {
  const OverriddenThresholds overridden({{"align_most_blocks", 32}});
  AlignProblem problem{{.experts = 5, .k = 64, .block_size = 16}, Ints(32 * 1040 * 64, 3)};
  for (std::size_t i = 0; i < problem.ids.size(); i += 997) problem.ids[i] = random.integer(-1, 5);
  check(problem);
}

TEST_P(Align, FillsItsCapacityWhenEveryExpertHasOnePair) {
  for (const int block_size : {1, 3, 1024}) {
    AlignProblem problem{{.experts = 40, .k = 1, .block_size = block_size}};
    for (int id = 39; id >= 0; --id) problem.ids.push_back(id);
    check(problem);
    EXPECT_EQ(expected(problem).total[0], align_capacity(40, 40, block_size));
  }
}

TEST_P(Align, ClampsTheLiveRowCount) {
  for (const RowPadding& padding :
       {RowPadding{-1}, RowPadding{INT32_MIN, true}, RowPadding{0, true},
        RowPadding{INT32_MAX, true}, RowPadding{INT64_MAX}}) {
    AlignProblem problem = AlignProblem::random(random, 6, 8, 4);
    problem.padding = padding;
    check(problem);
  }
}

TEST_P(Align, FillsOutputsOfAnyGreaterLength) {
  const AlignProblem problem{{.experts = 4, .k = 2, .block_size = 4, .pad = Pad::kSkip}, {3, 1}};
  AlignCall call(*this, problem);
  call.out.sorted_ids = call.stage.output(DType::kInt32, {11});
  call.out.block_experts = call.stage.output(DType::kInt32, {5});
  call.launch();
  EXPECT_EQ(call.read().sorted_ids, (Ints{1, 2, 2, 2, 0, 2, 2, 2, 2, 2, 2}));
  EXPECT_EQ(call.read().block_experts, (Ints{1, 3, -1, -1, -1}));
}

TEST_P(Align, AReplayFollowsNewIdsAndKeepsNothingFromTheLast) {
  for (const int rows : {8, 1000, 9000}) {
    AlignProblem problem{{.experts = 16, .k = 8, .block_size = 8}, Ints(std::size_t{8} * rows)};
    problem.dtype = DType::kInt64;
    problem.padding = {rows, true};
    const AlignCall call(*this, problem);
    const auto replay = record([&] { call.launch(); });
    for (const int live : {rows, rows / 3}) {
      for (std::int64_t& id : problem.ids) id = random.integer(-2, 16);
      problem.padding.num_valid = live;
      overwrite(call.ids, problem.ids);
      overwrite(std::get<TensorView>(call.options.padding.num_valid), std::vector{live});
      replay();
      expect_same(call.read(), expected(problem));
    }
  }
}

TEST_P(Align, TakesNoRows) {
  check({{.experts = 8, .k = 2, .block_size = 4}});
  check({{.experts = 8, .k = 2, .block_size = 4, .spare_blocks = 2}});
}

TEST(AlignSizes, CapacityFollowsItsFormula) {
  for (const int pairs : {0, 1, 7, 8, 9, 1000}) {
    for (const int block_size : {1, 5, 64}) {
      for (const bool keep : {false, true}) {
        EXPECT_EQ(align_capacity(pairs, 8, block_size, keep),
                  reference::sorted_length(
                      pairs, {.experts = 8, .block_size = block_size, .keep_dropped = keep}));
      }
    }
  }
}

TEST(AlignSizes, TheWorkspaceIsAtMostOneMebibyte) {
  for (int experts = 1; experts <= kMaxExperts; ++experts) {
    ASSERT_LE(align_workspace_size(experts) * 4, 1 << 20) << experts << " experts";
  }
}

}  // namespace
}  // namespace moegraph::test
