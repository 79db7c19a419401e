// On the CPU alone, where many draws are cheap. sample_test.cpp ties each GPU to its tokens.

#include <gtest/gtest.h>

#include <numeric>

#include "ops/sampling_calls.h"

namespace moegraph::test {
namespace {

constexpr std::int64_t kDraws = 25000;
constexpr double kRejected = 4.5;  // a right sampler exceeds this once in 300,000 seeds

// Pearson's statistic as a standard normal score (Wilson and Hilferty), with neighbouring entries
// pooled until each pool expects `least` draws.
double chi_square_score(const std::vector<double>& expected, const std::vector<double>& seen,
                        double least) {
  std::vector<std::pair<double, double>> pools(1);
  double left = std::accumulate(expected.begin(), expected.end(), 0.0);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (pools.back().first >= least && left >= least) pools.emplace_back();
    pools.back().first += expected[i];
    pools.back().second += seen[i];
    left -= expected[i];
  }
  double statistic = 0;
  for (const auto& [due, got] : pools) statistic += (got - due) * (got - due) / due;
  const auto freedom = static_cast<double>(pools.size() - 1);
  const double variance = 2 / (9 * freedom);
  return (std::cbrt(statistic / freedom) - 1 + variance) / std::sqrt(variance);
}

// The worse of a fine pooling, which sees single tokens, and a coarse one, which sees a tilt.
double misfit(const Ints& tokens, const reference::Kept& kept) {
  std::vector<double> counts(std::max(std::ranges::max(tokens), std::ranges::max(kept.tokens)) + 1);
  for (const std::int64_t token : tokens) ++counts[token];
  const auto draws = static_cast<double>(tokens.size());
  std::vector<double> expected;
  std::vector<double> seen;
  for (std::size_t i = 0; i < kept.tokens.size(); ++i) {
    expected.push_back(kept.probabilities[i] * draws);
    seen.push_back(counts[kept.tokens[i]]);
  }
  EXPECT_EQ(std::accumulate(seen.begin(), seen.end(), 0.0), draws) << "drew a dropped token";
  return std::max(chi_square_score(expected, seen, 20),
                  chi_square_score(expected, seen, draws / 10));
}

struct SamplerRoute {
  const char* name;
  int columns;
  float deviation;  // of the logits; 0 makes the row flat
  reference::Filter filter;
  TopPOver over = TopPOver::kTopK;
};
std::ostream& operator<<(std::ostream& out, const SamplerRoute& route) { return out << route.name; }

constexpr SamplerRoute kRoutes[] = {
    {"one_tile", 20, 1, {}},
    {"many_tiles", 1500, 2, {.temperature = 1.3F}},
    {"cold", 1500, 0.01F, {.temperature = 0.005F}},
    {"flat", 1500, 0, {}},
    {"min_p", 1500, 2, {.min_p = 0.02F}},
    {"shortlist", 1500, 2, {0.8F, 50}},
    {"shortlist_with_top_p", 1500, 2, {1, 200, 0.8F}},
    {"shortlist_overflow", 5000, 0, {1, 100}},
    {"radix_top_k", 1500, 1, {1, 700}},
    {"radix_top_k_with_top_p", 1500, 1, {1, 700, 0.6F}},
    {"top_p_accepted", 1500, 2, {.top_p = 0.95F}},
    {"top_p_often_rejected", 1500, 1, {.top_p = 0.3F}},
    {"top_p_fallback", 1500, 0.1F, {.top_p = 0.02F}},
    {"top_p_flat", 1500, 0, {.top_p = 0.2503F}},
    {"top_p_over_min_p", 1500, 2, {1, 0, 0.8F, 0.03F}, TopPOver::kTopKMinP},
    {"top_p_over_all", 1500, 2, {1, 100, 0.5F}, TopPOver::kAll},
};

class SampleDistribution : public testing::TestWithParam<SamplerRoute> {};
INSTANTIATE_TEST_SUITE_P(, SampleDistribution, testing::ValuesIn(kRoutes),
                         testing::PrintToStringParamName());

TEST_P(SampleDistribution, FitsTheReference) {
  const SamplerRoute& route = GetParam();
  const SampleProblem problem{.columns = route.columns,
                              .logits = Random(6).normals(route.columns, route.deviation),
                              .filters = {route.filter},
                              .over = route.over};
  const reference::Kept kept = reference::kept(problem.logits, route.filter, route.over);
  Rig cpu;
  EXPECT_LT(misfit(draw(cpu, problem, kDraws), kept), kRejected);
}

TEST(SampleStatistics, ThePositionsOfOneSeedFitToo) {
  const SampleProblem problem{1500, Random(6).normals(1500, 2)};
  Rig cpu;
  EXPECT_LT(misfit(draw(cpu, problem, kDraws, Vary::kPosition),
                   reference::kept(problem.logits, {}, problem.over)),
            kRejected);
}

// Two tokens are kept, one alone in its tile and one among dropped ones. If the fallback raced on
// the noise of the rejected draw, it would favour the tile that this draw came from.
TEST(SampleStatistics, TheTopPFallbackIsIndependentOfTheRejectedDraws) {
  SampleProblem problem{512, Floats(256, -kInf), {{.top_p = 0.1F}}};
  problem.logits.resize(512, -3);
  problem.logits[0] = problem.logits[256] = 0;
  Rig cpu;
  EXPECT_LT(misfit(draw(cpu, problem, 4 * kDraws), {{0, 256}, {0.5, 0.5}}), kRejected);
}

TEST(SampleStatistics, TheFitNoticesATemperatureThatIsOffByATwentieth) {
  const SampleProblem problem{1500, Random(6).normals(1500, 2), {{.temperature = 1.05F}}};
  Rig cpu;
  EXPECT_GT(misfit(draw(cpu, problem, kDraws), reference::kept(problem.logits, {}, problem.over)),
            kRejected);
}

TEST(SampleStatistics, ConsecutivePositionsAreIndependent) {
  Rig cpu;
  const Ints tokens = draw(cpu, {8, Floats(8)}, 2 * kDraws, Vary::kPosition);
  std::vector<double> pairs(64);
  for (std::int64_t i = 0; i < kDraws; ++i) ++pairs[tokens[2 * i] * 8 + tokens[2 * i + 1]];
  EXPECT_LT(chi_square_score(std::vector(64, kDraws / 64.0), pairs, 20), kRejected);
}

}  // namespace
}  // namespace moegraph::test
