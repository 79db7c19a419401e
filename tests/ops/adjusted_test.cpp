// Masks, biases, penalties and their history; log-probabilities and the kept set.

#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/adjusted_calls.h"
#include "ops/refusals.h"

namespace moegraph::test {
namespace {

using testing::ElementsAre;

class Adjusted : public BackendTest {
 protected:
  // One partial word, one block, and a cluster with a partial tile.
  template <class Check>
  static void for_each_problem(std::uint64_t seed, const Check& check) {
    Random random(seed);
    for (const std::int64_t columns : {5, 33, 700, 700, 2100, 16500}) {
      const AdjustedProblem problem =
          AdjustedProblem::random(random, columns > 10000 ? 6 : 16, columns);
      SCOPED_TRACE(testing::PrintToString(problem.base));
      check(problem);
    }
  }

  Floats filtered(const AdjustedProblem& problem) {
    FilterCall call(*this, problem.base);
    problem.add_to(call.filters, call.stage);
    call.launch();
    return call.read();
  }

  static AdjustedProblem unfiltered(AdjustedProblem problem) {
    problem.base.filters = {{}};
    return problem;
  }

  static AdjustedProblem in_float32(AdjustedProblem problem) {
    problem.base.logits = rounded_to(problem.base.dtype, problem.base.logits);
    problem.base.dtype = DType::kFloat32;
    return problem;
  }
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Adjusted);

TEST_P(Adjusted, LogitsEqualTheReference) {
  for_each_problem(1, [&](const AdjustedProblem& problem) {
    const Floats result = filtered(unfiltered(in_float32(problem)));
    for (std::int64_t row = 0; row < problem.base.rows(); ++row) {
      const std::vector<double> expected = problem.adjusted_row(row);
      for (std::int64_t id = 0; id < problem.base.columns; ++id) {
        const double value = result[row * problem.base.columns + id];
        if (std::isfinite(expected[id])) {
          ASSERT_NEAR(value, expected[id], 1e-5 + 1e-6 * std::abs(expected[id]))
              << row << ", " << id;
        } else {
          ASSERT_EQ(value, expected[id] > 0 ? kInf : -kInf) << row << ", " << id;
        }
      }
    }
  });
}

TEST_P(Adjusted, DrawIsThatOfLogitsAdjustedBeforehand) {
  for_each_problem(2, [&](const AdjustedProblem& problem) {
    SampleProblem beforehand = in_float32(problem).base;
    beforehand.logits = filtered(unfiltered(in_float32(problem)));
    const ScoredCall call(*this, problem);
    call.launch();
    EXPECT_EQ(call.read().tokens, result_of<SampleCall>(*this, beforehand).tokens);
  });
}

double log_softmax(const Floats& logits, std::int64_t token, double temperature) {
  const auto value = [](float logit) -> double {
    return std::isnan(logit) ? -std::numeric_limits<double>::infinity()
                             : std::min<double>(logit, std::numeric_limits<float>::max());
  };
  const double peak = value(std::ranges::max(logits, {}, value));
  double total = 0;
  for (const float logit : logits) total += std::exp((value(logit) - peak) / temperature);
  return std::max<double>((value(logits[token]) - peak) / temperature - std::log(total),
                          std::numeric_limits<float>::lowest());
}

TEST_P(Adjusted, LogProbabilityIsThatOfTheNamedDistribution) {
  for_each_problem(3, [&](AdjustedProblem problem) {
    const Floats processed = filtered(in_float32(problem));
    const Floats raw = in_float32(problem).base.logits;
    for (const LogprobsOf of : {LogprobsOf::kRaw, LogprobsOf::kProcessed}) {
      problem.logprobs_of = of;
      const ScoredCall call(*this, problem);
      call.launch();
      const Sampled sampled = call.read();
      const Floats logprobs = call.logprobs();
      const bool is_raw = of == LogprobsOf::kRaw;
      for (std::int64_t row = 0; row < problem.base.rows(); ++row) {
        const double temperature =
            is_raw ? 1 : std::max(problem.base.filter(row).temperature, 1e-5F);
        const double expected =
            static_cast<Status>(sampled.status[row]) == Status::kEmpty
                ? 0
                : log_softmax(row_of(is_raw ? raw : processed, row, problem.base.columns),
                              sampled.tokens[row], temperature);
        EXPECT_NEAR(logprobs[row], expected, 2e-6 + 1e-6 * std::abs(expected))
            << row << ", raw " << is_raw;
      }
    }
  });
}

// Those that can be drawn, best first.
Ints ranked_tokens(Floats logits) {
  Ints tokens;
  for (std::int64_t id = 0; id < std::ssize(logits); ++id) {
    if (logits[id] > -kInf) tokens.push_back(id);
    logits[id] = std::min(logits[id], std::numeric_limits<float>::max());
  }
  std::ranges::stable_sort(tokens, std::greater(), [&](std::int64_t id) { return logits[id]; });
  return tokens;
}

TEST_P(Adjusted, TopLogprobsAreTheBestOfTheNamedDistribution) {
  for_each_problem(6, [&](AdjustedProblem problem) {
    const std::int64_t n = problem.top_count = std::max<std::int64_t>(problem.top_count, 2);
    const bool is_raw = problem.logprobs_of == LogprobsOf::kRaw;
    const Floats scores = is_raw ? in_float32(problem).base.logits : filtered(in_float32(problem));
    problem.base.padding.num_valid = problem.base.rows() - 1;
    const Details drawn = details_of(*this, problem);
    for (std::int64_t row = 0; row < problem.base.rows(); ++row) {
      const Floats logits = row_of(scores, row, problem.base.columns);
      const auto status = static_cast<Status>(drawn.status[row]);
      Ints best =
          status == Status::kEmpty || status == Status::kPadded ? Ints{} : ranked_tokens(logits);
      const std::int64_t filled = std::min(n, std::ssize(best));
      best.resize(n);
      ASSERT_EQ(row_of(drawn.top_ids, row, n), best) << row;
      const double temperature = is_raw ? 1 : std::max(problem.base.filter(row).temperature, 1e-5F);
      for (std::int64_t place = 0; place < n; ++place) {
        const auto logprob = std::bit_cast<float>(drawn.top_logprobs[row * n + place]);
        if (place >= filled) {
          EXPECT_EQ(logprob, -kInf);
          continue;
        }
        const double expected = log_softmax(logits, best[place], temperature);
        EXPECT_NEAR(logprob, expected, 2e-6 + 1e-6 * std::abs(expected)) << row << ", " << place;
        if (best[place] != drawn.tokens[row]) continue;
        EXPECT_EQ(drawn.top_logprobs[row * n + place], drawn.logprobs[row]);
      }
    }
  });
}

TEST_P(Adjusted, KeptIsWhatTheFiltersLeave) {
  for_each_problem(7, [&](AdjustedProblem problem) {
    const std::int64_t columns = problem.base.columns;
    const std::int64_t words = (columns + 31) / 32;
    const std::int64_t live = problem.base.rows() - 1;
    const Floats left = filtered(in_float32(problem));
    Ints expected(problem.base.rows() * words);
    for (std::int64_t i = 0; i < live * columns; ++i) {
      const auto bit = static_cast<std::int32_t>(1U << i % columns % 32);
      if (left[i] != -kInf) expected[i / columns * words + i % columns / 32] |= bit;
    }
    problem.base.padding.num_valid = live;
    EXPECT_EQ(details_of(*this, problem).kept, expected);
  });
}

// The widest bias, over more tiles than a GPU has buckets for them.
TEST_P(Adjusted, RepeatedIdsAreAddedInTheOrderOfTheirColumns) {
  constexpr std::int64_t kColumns = (1 << 18) + 300;
  Random random(8);
  AdjustedProblem problem{.base = {.columns = kColumns, .logits = Floats(kColumns, 1)},
                          .requests = {0},
                          .penalties = {{}},
                          .bias_values = random.normals(kMaxBiases, 100)};
  for (int i = 0; i < kMaxBiases; ++i)
    problem.bias_ids.push_back(random.integer(0, 299) + (random.chance(0.5) ? 1 << 18 : 0));
  const std::vector<double> expected = problem.adjusted_row(0);
  EXPECT_EQ(filtered(problem), Floats(expected.begin(), expected.end()));
}

TEST_P(Adjusted, ReplayGivesTheBitsOfTheCpu) {
  Rig cpu;
  for_each_problem(4, [&](AdjustedProblem problem) {
    problem.base.padding.num_valid = problem.base.rows() - 1;
    const ScoredCall call(*this, problem);
    record([&] { call.launch(); })();
    EXPECT_EQ(call.details(), details_of(cpu, problem));
    EXPECT_EQ(call.logprobs().back(), 0);
  });
}

TEST_P(Adjusted, RememberCountsOutputAndPassesOverPaddingAndWildIds) {
  Stage stage(*this, Layout::kMisaligned);
  const History history = empty_history(stage, 2, 3);
  remember(history, stage.ints({0, 1}, {2}), {.prompt = true}, stream());
  remember(history, stage.ints({2, 2, 3, -1, 0, 1, 0}, {7}),
           {.requests = stage.ints({0, 0, 0, 1, 2, 1, 1}, {7}), .padding = {.num_valid = 6}},
           stream());
  EXPECT_THAT(stage.read_ints(history.seen), ElementsAre(0b101, 0b010));
  EXPECT_THAT(stage.read_ints(history.counts), ElementsAre(0, 0, 2, 0, 1, 0));
  EXPECT_THAT([&] { remember(history, stage.ints({0, 0, 0}, {3}), {}, stream()); },
              refused_with("moegraph.remember", "history.counts", "S>=3"));
}

TEST_P(Adjusted, BadArgumentsAreRefused) {
  Random random(5);
  const auto penalties = [](ScoredCall& call) -> Penalties& {
    return call.options.filters.penalties;
  };
  const auto set_bias = [](ScoredCall& call, std::int64_t ids, std::int64_t values) {
    call.options.filters.logit_bias = {call.stage.ints(Ints(4 * ids), {4, ids}),
                                       call.stage.floats(Floats(4 * values), {4, values})};
  };
  const auto set_top = [](ScoredCall& call, std::int64_t ids, std::int64_t logprobs) {
    call.out.top = {call.stage.output(DType::kInt64, {4, ids}),
                    call.stage.output(DType::kFloat32, {4, logprobs})};
  };
  expect_refusals<ScoredCall>(
      *this, "sample", AdjustedProblem::random(random, 4, 40),
      {{[&](ScoredCall& c) { penalties(c).repetition = 0.0F; },
        {"repetition_penalty is 0", "above 0"}},
       {[&](ScoredCall& c) { penalties(c).frequency = kNaN; }, {"frequency_penalty is nan"}},
       {[&](ScoredCall& c) { penalties(c) = {.presence = 0.5F}; },
        {"presence_penalty", "no history"}},
       {[&](ScoredCall& c) { penalties(c).history.reset(); }, {"requests", "no history"}},
       {[&](ScoredCall& c) { penalties(c).requests.reset(); }, {"history.counts", "S>=4"}},
       {[&](ScoredCall& c) { penalties(c).history = empty_history(c.stage, 3, 39); }, {"V>=40"}},
       {[](ScoredCall& c) { c.options.filters.allowed = c.stage.ints(Ints(4), {4, 1}); },
        {"allowed", "ceil(V/32)>=2"}},
       {[&](ScoredCall& c) { set_bias(c, 2049, 2049); }, {"logit_bias", "2049", "2048"}},
       {[&](ScoredCall& c) { set_bias(c, 3, 2); }, {"logit_bias.values", "m=3"}},
       {[&](ScoredCall& c) { set_top(c, 33, 33); }, {"top_ids", "33", "32"}},
       {[&](ScoredCall& c) { set_top(c, 3, 2); }, {"top_logprobs", "n=3"}},
       {[](ScoredCall& c) { c.out.logprobs.reset(); }, {"top_logprobs is set, but logprobs"}},
       {[](ScoredCall& c) { c.out.kept = c.stage.output(DType::kInt32, {4, 1}); },
        {"kept", "ceil(V/32)=2"}},
       {[](ScoredCall& c) { c.out.logprobs = c.out.tokens; }, {"logprobs", "int64", "float32"}}});
}

}  // namespace
}  // namespace moegraph::test
