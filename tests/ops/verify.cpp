#include "ops/verify.h"

#include <gmock/gmock.h>

#include <algorithm>

namespace moegraph::test {
namespace {

constexpr double kSlack = 1e-6;

void expect_near(const reference::Gated& actual, const reference::Gated& expected,
                 const GateProblem& problem) {
  const std::int64_t k = problem.settings.k;
  ASSERT_EQ(actual.status, expected.status);
  for (std::int64_t t = 0; t < problem.rows(); ++t) {
    ASSERT_EQ(row_of(actual.ids, t, k), row_of(expected.ids, t, k)) << "row " << t;
  }
  for (std::size_t i = 0; i < expected.weights.size(); ++i) {
    ASSERT_NEAR(actual.weights[i], expected.weights[i], 4e-6 * std::abs(expected.weights[i]))
        << "row " << i / k;
  }
}

Ints check_prefix(std::span<const float> row, const Floats& filtered,
                  const reference::Filter& filter, TopPOver over) {
  const std::int64_t count = std::ssize(filtered) - std::ranges::count(filtered, -kInf);
  Ints kept = reference::kept(row, filter, over, kSlack).tokens;
  EXPECT_LE(count, std::ssize(kept));
  EXPECT_GE(count, std::ssize(reference::kept(row, filter, over, -kSlack).tokens));
  kept.resize(std::min(count, std::ssize(kept)));
  Floats expected(filtered.size(), -kInf);
  for (const std::int64_t token : kept) expected[token] = row[token];
  EXPECT_EQ(bits_of(filtered), bits_of(expected));
  return kept;
}

}  // namespace

reference::Gated verify(Rig& rig, const GateProblem& problem) {
  SCOPED_TRACE(problem);
  const reference::Gated actual = result_of<GateCall>(rig, problem);
  reference::GateSettings settings = problem.settings;
  settings.bias = rounded_to(problem.bias_dtype, settings.bias);
  const reference::Gated expected =
      reference::gate(rounded_to(problem.dtype, problem.logits), settings,
                      problem.padding.mask(problem.rows()), actual.ids);
  expect_near(actual, expected, problem);
  if (rig.device().is_cuda()) {
    Rig cpu;
    expect_same(actual, result_of<GateCall>(cpu, problem));
  }
  return actual;
}

void verify(Rig& rig, const AlignProblem& problem) {
  SCOPED_TRACE(problem);
  expect_same(
      result_of<AlignCall>(rig, problem),
      reference::align(problem.ids, problem.settings, problem.padding.mask(problem.rows())));
}

Sampled verify(Rig& rig, const SampleProblem& problem) {
  SCOPED_TRACE(problem);
  const Sampled sampled = result_of<SampleCall>(rig, problem);
  const Floats filtered = result_of<FilterCall>(rig, problem);
  const Floats logits = rounded_to(problem.dtype, problem.logits);
  const std::vector<bool> padded = problem.padding.mask(problem.rows());

  for (std::int64_t t = 0; t < problem.rows(); ++t) {
    SCOPED_TRACE(testing::Message() << "row " << t << ", " << to_string(problem.filter(t)));
    const auto row = std::span(logits).subspan(t * problem.columns,
                                               problem.vocab_size.value_or(problem.columns));
    const Ints kept =
        check_prefix(row, row_of(filtered, t, problem.columns), problem.filter(t), problem.over);
    const Status status = padded[t] ? Status::kPadded : reference::status_of(row);
    EXPECT_EQ(sampled.status[t], static_cast<int>(status));
    const Ints allowed = padded[t] || kept.empty() ? Ints{0} : kept;
    EXPECT_THAT(allowed, testing::Contains(sampled.tokens[t]));
  }
  if (rig.device().is_cuda()) {
    Rig cpu;
    EXPECT_EQ(sampled.tokens, result_of<SampleCall>(cpu, problem).tokens);
    EXPECT_EQ(bits_of(filtered), bits_of(result_of<FilterCall>(cpu, problem)));
  }
  return sampled;
}

AlignProblem alignment_for(Random& random, const GateProblem& gating) {
  AlignProblem aligning =
      AlignProblem::random(random, gating.rows(), gating.settings.experts, gating.settings.k);
  aligning.dtype = gating.index_dtype;
  aligning.padding = gating.padding;
  aligning.settings.pad = gating.settings.pad;
  aligning.settings.keep_dropped = gating.settings.pad == Pad::kSkip && random.chance(0.7);
  aligning.settings.dropped_first = aligning.settings.keep_dropped && random.chance(0.5);
  return aligning;
}

void verify_route(Rig& rig, const GateProblem& gating, const AlignProblem& aligning) {
  SCOPED_TRACE(testing::Message() << gating << "; " << aligning);
  const GateCall gate_half(rig, gating);
  const AlignCall align_half(rig, aligning);
  launch_route(gate_half, align_half);

  Rig cpu;
  const reference::Gated gated = result_of<GateCall>(cpu, gating);
  expect_same(gate_half.read(), gated);
  expect_same(align_half.read(),
              reference::align(gated.ids, aligning.settings, gating.padding.mask(gating.rows())));
}

}  // namespace moegraph::test
