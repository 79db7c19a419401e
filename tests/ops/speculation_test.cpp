#include <algorithm>
#include <numeric>

#include "moegraph/verify.h"
#include "ops/adjusted_calls.h"
#include "ops/refusals.h"

namespace moegraph::test {
namespace {

using testing::Each;
using testing::ElementsAre;

struct VerifyProblem {
  AdjustedProblem draw;
  Ints drafts;
  Ints parents;
  DType id_dtype = DType::kInt64;
};

struct VerifyCall : ScoredCall {
  VerifyCall(Rig& rig, const VerifyProblem& problem)
      : ScoredCall(rig, problem.draw),
        drafts{stage.ints(problem.drafts, out.tokens.shape, problem.id_dtype),
               stage.ints(problem.parents, out.tokens.shape, problem.id_dtype)},
        accepted(stage.output(DType::kBool, out.tokens.shape)) {}

  void launch() const { verify(logits, drafts, options, out, accepted, stage.stream()); }
  Ints read_accepted() const { return stage.read_ints(accepted); }

  Drafts drafts;
  TensorView accepted;
};

// The rule as the manual words it.
Ints accepted_by_rule(const VerifyProblem& problem, const Sampled& drawn) {
  const auto is = [&](std::int64_t row, Status status) {
    return static_cast<Status>(drawn.status[row]) == status;
  };
  Ints accepted;
  for (std::int64_t row = 0; row < std::ssize(drawn.tokens); ++row) {
    const std::int64_t parent = problem.parents[row];
    bool follows = parent >= 0 && parent < row && accepted[parent] != 0 &&
                   !is(parent, Status::kEmpty) && problem.drafts[row] == drawn.tokens[parent];
    for (std::int64_t other = 0; follows && other < row; ++other)
      follows = problem.parents[other] != parent || accepted[other] == 0;
    accepted.push_back(!is(row, Status::kPadded) && (parent == -1 || follows) ? 1 : 0);
  }
  return accepted;
}

// Gives each row a history of its own, in which the drafts on its path are output.
AdjustedProblem with_paths_remembered(const VerifyProblem& problem) {
  const AdjustedProblem& shared = problem.draw;
  const std::vector<bool> padded = shared.base.padding.mask(shared.base.rows());
  AdjustedProblem own = shared;
  own.history_size = shared.base.rows();
  own.past.clear();
  for (std::int64_t row = 0; row < shared.base.rows(); ++row) {
    const std::int64_t request = shared.requests[row];
    own.requests[row] = request >= 0 && request < shared.history_size ? row : -1;
    for (const auto& token : shared.past) {
      if (token.request == request) own.past.push_back({row, token.id, token.in_prompt});
    }
    for (std::int64_t at = row; !padded[at] && problem.parents[at] >= 0 && problem.parents[at] < at;
         at = problem.parents[at]) {
      own.past.push_back({row, problem.drafts[at], false});
    }
  }
  return own;
}

VerifyProblem wild_problem(Random& random, int rows, int columns) {
  VerifyProblem problem{AdjustedProblem::random(random, rows, columns)};
  problem.draw.base.padding = RowPadding::random(random, rows);
  const Ints likely = [&] {
    Rig cpu;
    return details_of(cpu, problem.draw).tokens;
  }();
  for (int row = 0; row < rows; ++row) {
    const std::int64_t near = random.integer(std::max(row - 3, 0), row);
    const std::int64_t parent =
        random.chance(0.8) ? near - 1 : pick(random, Ints{-1, -2, row, rows, INT64_MIN, 1LL << 32});
    const std::int64_t guess = likely[std::clamp<std::int64_t>(parent, 0, rows - 1)];
    problem.parents.push_back(parent);
    problem.drafts.push_back(
        random.chance(0.7) ? guess : pick(random, Ints{0, -1, columns, guess + (1LL << 32)}));
  }
  return problem;
}

// Rows whose only token is 0, with no history.
VerifyProblem certain_problem(const Ints& parents) {
  const auto rows = std::ssize(parents);
  return {.draw = {.base = {.logits = Floats(rows)},
                   .history_size = 0,
                   .requests = Ints(rows),
                   .penalties = std::vector<reference::Penalty>(rows)},
          .drafts = Ints(rows),
          .parents = parents,
          .id_dtype = DType::kInt32};
}

class Speculation : public BackendTest {};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Speculation);

TEST_P(Speculation, WildDraftsAndParentsFollowTheRule) {
  Random random(1);
  Rig cpu;
  int drafts_accepted = 0;
  for (const auto& [rows, columns] : {std::pair{1, 9}, {40, 6}, {24, 700}, {6, 16500}}) {
    const VerifyProblem problem = wild_problem(random, rows, columns);
    SCOPED_TRACE(problem.draw.base);
    const VerifyCall call(*this, problem);
    record([&] { call.launch(); })();
    EXPECT_EQ(call.details(), details_of(cpu, with_paths_remembered(problem)));
    const Ints accepted = call.read_accepted();
    EXPECT_EQ(accepted, accepted_by_rule(problem, call.read()));
    for (int row = 0; row < rows; ++row)
      drafts_accepted += accepted[row] != 0 && problem.parents[row] >= 0 ? 1 : 0;
  }
  EXPECT_GT(drafts_accepted, 3);
}

// A GPU takes 1,024 rows at a time.
TEST_P(Speculation, PathsAndSiblingsMaySpanAnyDistance) {
  constexpr int kRows = 2100;
  Random random(2);
  Ints long_chain{-1};  // with a second child at every other step
  Ints scattered;
  for (int row = 1; row < kRows; ++row)
    long_chain.push_back(row % 3 == 2 ? row - 1 : std::max(row - 2, 0));
  for (int row = 0; row < kRows; ++row)
    scattered.push_back(random.chance(0.2) ? -1 : random.integer(-1, row - 1));
  for (const Ints& parents : {long_chain, scattered}) {
    const VerifyProblem problem = certain_problem(parents);
    VerifyCall call(*this, problem);
    call.options.filters.penalties = {};
    call.out = {call.out.tokens, call.out.status};
    call.launch();
    const Ints accepted = call.read_accepted();
    EXPECT_EQ(accepted, accepted_by_rule(problem, call.read()));
    EXPECT_GT(std::reduce(accepted.begin() + 2048, accepted.end()), 5);
  }
}

TEST_P(Speculation, WithAHistoryARowPastTheDeepestPathIsPadded) {
  Ints chain(kMaxDraftDepth + 2);
  std::iota(chain.begin(), chain.end(), -1);
  VerifyProblem problem = certain_problem(chain);
  problem.draw.history_size = 1;
  VerifyCall call(*this, problem);
  call.out = {call.out.tokens, call.out.status};
  call.options.filters.temperature = 0.0F;
  call.launch();
  Ints expected(kMaxDraftDepth + 1, 1);
  expected.push_back(0);
  EXPECT_EQ(call.read_accepted(), expected);
  EXPECT_EQ(static_cast<Status>(call.read().status.back()), Status::kPadded);
}

TEST_P(Speculation, NothingFollowsAnEmptyOrPaddedRow) {
  VerifyProblem problem = certain_problem({-1, 0, -1, 2, -1, 4, 4, 4});
  problem.draw.history_size = 1;
  problem.draw.base.logits[0] = kNaN;
  problem.draw.base.padding.is_padding = {0, 0, 1, 0, 0, 1, 0, 0};
  const VerifyCall call(*this, problem);
  call.launch();
  EXPECT_THAT(call.read_accepted(), ElementsAre(1, 0, 0, 0, 1, 0, 1, 0));
  EXPECT_THAT(call.read().tokens, Each(0));
}

TEST_P(Speculation, BadArgumentsAreRefused) {
  Random random(3);
  expect_refusals<VerifyCall>(
      *this, "verify", wild_problem(random, 4, 40),
      {{[](VerifyCall& c) { c.drafts.tokens.shape[0] = 3; }, {"drafts", "T=4"}},
       {[](VerifyCall& c) { c.drafts.parents.dtype = DType::kUInt32; }, {"parents", "uint32"}},
       {[](VerifyCall& c) { move_elsewhere(c.drafts.parents); }, {"parents"}},
       {[](VerifyCall& c) { c.accepted.dtype = DType::kUInt8; }, {"accepted", "bool"}},
       {[](VerifyCall& c) { c.options.filters.top_p = 2.0F; }, {"top_p"}}});
}

}  // namespace
}  // namespace moegraph::test
