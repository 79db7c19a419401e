#include "ops/random_cases.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/tuning.h"
#include "moegraph/detail/gpu.h"
#include "moegraph/dispatch.h"
#include "ops/adjusted_calls.h"
#include "ops/verify.h"
#include "simd/row_kernels.h"

namespace moegraph::test {
namespace {

constexpr detail::Tuning kTuning;

constexpr std::int64_t kMostElements = 1 << 18;  // of one tensor, at a scale of 1

// From 1 to `most`: of any magnitude alike, or next to one of `edges` or to a power of two.
std::int64_t random_size(Random& random, std::int64_t most, const Ints& edges = {}) {
  const double bits = random.uniform() * std::log2(static_cast<double>(most + 1));
  auto size = static_cast<std::int64_t>(std::exp2(bits));
  if (random.chance(0.3)) size = (std::int64_t{1} << std::lround(bits)) + random.integer(-1, 1);
  if (!edges.empty() && random.chance(0.2)) size = pick(random, edges) + random.integer(-1, 1);
  return std::clamp<std::int64_t>(size, 1, most);
}

std::int64_t random_rows(Random& random, std::int64_t most, const Ints& edges = {}) {
  return random.chance(0.02) ? 0 : random_size(random, std::max<std::int64_t>(most, 1), edges);
}

template <class Check>
void on_every_cpu_target(Random& random, const Check& check) {
  const detail::RowKernels& usual = detail::row_kernels();
  for (const detail::RowKernels* kernels : detail::supported_row_kernels()) {
    const int threads = random.integer(1, 7);
    SCOPED_TRACE(testing::Message() << kernels->name << " on " << threads << " threads");
    detail::use_row_kernels(*kernels);
    Rig cpu(Device::cpu(), threads);
    check(cpu);
  }
  detail::use_row_kernels(usual);
}

// Any row that is not padded.
std::optional<std::int64_t> live_row(Random& random, const RowPadding& padding, std::int64_t rows) {
  if (rows == 0) return std::nullopt;
  const int row = random.integer(0, static_cast<int>(rows) - 1);
  return padding.mask(rows)[row] ? std::nullopt : std::optional(row);
}

// Distinct ids for each row, of which one is now and then wild or repeated.
Ints random_forced_ids(Random& random, std::int64_t rows, int experts, std::int64_t k) {
  Ints ids;
  for (std::int64_t t = 0; t < rows; ++t) {
    const int first = random.integer(0, experts - 1);
    for (int j = 0; j < k; ++j) ids.push_back((first + j) % experts);
    if (random.chance(0.2)) ids.back() = pick(random, Ints{-1, experts, INT32_MAX, first});
  }
  return ids;
}

// A shape that models have, which is what the lean kernels are for.
GateProblem usual_gating(Random& random, int scale) {
  const std::int64_t experts =
      pick(random, Ints{8, 16, 32, 40, 60, 64, 72, 128, 160, 192, 256, 288, 384, 512});
  const std::int64_t k = random.integer(
      1, static_cast<int>(std::min<std::int64_t>(experts / 2, random.chance(0.8) ? 10 : 32)));
  const std::int64_t rows = random_rows(random, scale * kMostElements / (experts + 4 * k + 16),
                                        {16, 128, 256, 1024, 2048});
  GateProblem problem = contiguous(GateProblem::random(random, rows, experts, k));
  if (experts % 8 == 0 && experts >= 16 && random.chance(0.4)) {
    problem.settings.groups = pick(random, Ints{2, 4, 8});
    problem.settings.top_groups = problem.settings.groups / 2;
    if (random.chance(0.3)) problem.settings.group_score = GroupScore::kMax;
  }
  return problem;
}

GateProblem random_gating(Random& random, int scale) {
  if (random.chance(0.5)) return usual_gating(random, scale);
  const std::int64_t groups = random.chance(0.4) ? random_size(random, 64) : 1;
  const std::int64_t group_size = random_size(random, kMaxExperts / groups, {128, 256, 512});
  const std::int64_t top_groups = random_size(random, groups);
  const std::int64_t experts = groups * group_size;
  const std::int64_t k = random_size(random, std::min(kMaxPicks, top_groups * group_size));
  const std::int64_t rows =
      random_rows(random, scale * kMostElements / (experts + 4 * k + 16),
                  {kTuning.route_block_up_to_rows, kTuning.route_cluster_up_to_rows,
                   kTuning.gate_warp_per_row_up_to});

  GateProblem problem = GateProblem::random(random, rows, experts, k);
  reference::GateSettings& settings = problem.settings;
  settings.groups = groups;
  settings.top_groups = top_groups;
  if (group_size == 1 || random.chance(0.5)) settings.group_score = GroupScore::kMax;
  if (!settings.bias.empty() && random.chance(0.2)) {
    settings.bias = hostile_logits(random, 1, experts);
  }
  if (random.chance(0.15)) {
    settings.forced_ids = random_forced_ids(random, rows, static_cast<int>(experts), k);
    problem.forced_dtype = pick(random, kIndexTypes);
  }
  return problem;
}

AlignProblem random_aligning(Random& random, std::int64_t most_pairs) {
  const std::int64_t k = random_size(random, kMaxPicks);
  const std::int64_t rows =
      random_rows(random, most_pairs / k,
                  {kTuning.align_pairs_per_block / k,
                   kTuning.align_one_launch_up_to_pairs / detail::kMaxClusterSize / k,
                   kTuning.align_one_launch_up_to_pairs / k});
  AlignProblem problem = AlignProblem::random(random, rows, random_size(random, kMaxExperts), k);
  problem.settings.dropped_first = problem.settings.keep_dropped && random.chance(0.5);
  return problem;
}

void check_gate(Rig& rig, std::uint64_t seed, int scale) {
  Random random(seed);
  const GateProblem problem = random_gating(random, scale);
  const reference::Gated gated = verify(rig, problem);
  SCOPED_TRACE(problem);
  on_every_cpu_target(random,
                      [&](Rig& cpu) { expect_same(result_of<GateCall>(cpu, problem), gated); });

  const std::optional<std::int64_t> t = live_row(random, problem.padding, problem.rows());
  if (!t) return;
  const std::int64_t k = problem.settings.k;
  GateProblem alone = problem;
  alone.logits = row_of(problem.logits, *t, problem.settings.experts);
  alone.padding = {};
  if (Ints& forced = alone.settings.forced_ids; !forced.empty()) forced = row_of(forced, *t, k);
  expect_same(result_of<GateCall>(rig, alone),
              {row_of(gated.ids, *t, k), row_of(gated.weights, *t, k), {gated.status[*t]}});
}

void check_align(Rig& rig, std::uint64_t seed, int scale) {
  Random random(seed);
  AlignProblem problem = random_aligning(random, scale * kMostElements / 4);
  if (problem.settings.experts <= 256) {
    problem.settings.block_size = random_size(random, kMaxBlockSize);
  }
  verify(rig, problem);
  on_every_cpu_target(random, [&](Rig& cpu) { verify(cpu, problem); });
}

void check_route(Rig& rig, std::uint64_t seed, int scale) {
  Random random(seed);
  const GateProblem gating = random_gating(random, scale);
  AlignProblem aligning = alignment_for(random, gating);
  if (random.chance(0.7)) aligning.layout = gating.layout;
  verify_route(rig, gating, aligning);
  on_every_cpu_target(random, [&](Rig& cpu) { verify_route(cpu, gating, aligning); });
}

// A NaN may have any sign and payload in the reference.
std::vector<std::uint32_t> bits_with_one_nan(Floats values) {
  std::ranges::replace_if(values, [](float value) { return std::isnan(value); }, kNaN);
  return bits_of(values);
}

// The reference takes each row alone.
void check_dispatch_and_combine(Rig& rig, std::uint64_t seed, int scale) {
  Random random(seed);
  const AlignProblem problem = random_aligning(random, scale * 256);
  const std::int64_t rows = problem.rows();
  const std::int64_t k = problem.settings.k;
  reference::Aligned aligned =
      reference::align(problem.ids, problem.settings, problem.padding.mask(rows));
  const std::int64_t length = std::ssize(aligned.sorted_ids);
  for (Ints* indices : {&aligned.sorted_ids, &aligned.slots}) {
    for (std::int64_t& index : *indices) {
      if (random.chance(0.02)) index = pick(random, Ints{-1, -2, length, INT32_MIN, INT32_MAX});
    }
  }
  const std::int64_t hidden = random_size(random, scale * kMostElements / (length + 32) + 1);
  const DType dtype = pick(random, kFloatTypes);
  const Floats x = rounded_to(dtype, hostile_logits(random, rows, hidden));
  const Floats y = rounded_to(dtype, hostile_logits(random, length, hidden));
  const Floats weights = random.normals(rows * k);
  SCOPED_TRACE(testing::Message() << problem << "; " << hidden << " of " << name_of(dtype));

  const auto run = [&](Rig& on) {
    Stage stage(on, problem.layout);
    const Alignment alignment{.sorted_ids = stage.ints(aligned.sorted_ids, {length}),
                              .slots = stage.ints(aligned.slots, {rows, k})};
    const TensorView gathered = stage.output(dtype, {length, hidden});
    const TensorView sums = stage.output(dtype, {rows, hidden});
    dispatch(stage.floats(x, {rows, hidden}, dtype), alignment, gathered, on.stream());
    combine(stage.floats(y, {length, hidden}, dtype), alignment, stage.floats(weights, {rows, k}),
            sums, on.stream());
    stage.expect_gaps_untouched();
    return std::pair(stage.read_floats(gathered), stage.read_floats(sums));
  };
  const std::pair<Floats, Floats> actual = run(rig);
  EXPECT_EQ(bits_with_one_nan(actual.first),
            bits_with_one_nan(reference::dispatch(x, hidden, aligned.sorted_ids, k)));
  EXPECT_EQ(bits_with_one_nan(actual.second),
            bits_with_one_nan(
                rounded_to(dtype, reference::combine(y, hidden, aligned.slots, weights, k))));
  on_every_cpu_target(random, [&](Rig& cpu) {
    const auto [gathered, sums] = run(cpu);
    EXPECT_EQ(bits_of(gathered), bits_of(actual.first));
    EXPECT_EQ(bits_of(sums), bits_of(actual.second));
  });
}

void check_sample(Rig& rig, std::uint64_t seed, int scale) {
  Random random(seed);
  constexpr std::int64_t kBlock = kTuning.sample_tokens_per_block;
  const std::int64_t columns =
      random_size(random, std::min(kMaxVocabulary, scale * kMostElements / 2),
                  {256, 384, 2 * kBlock, 4 * kBlock, 8 * kBlock});
  const std::int64_t rows = random_rows(random, scale * kMostElements / (columns + 4096));
  SampleProblem problem = SampleProblem::random(random, rows, columns);
  if (rows == 0) problem = {.columns = columns};
  problem.padding = RowPadding::random(random, rows);
  if (random.chance(0.2)) problem.vocab_size = random.integer(1, static_cast<int>(columns));

  const Sampled sampled = verify(rig, problem);
  const Floats filtered = result_of<FilterCall>(rig, problem);
  SCOPED_TRACE(problem);
  on_every_cpu_target(random, [&](Rig& cpu) {
    EXPECT_EQ(result_of<SampleCall>(cpu, problem).tokens, sampled.tokens);
    EXPECT_EQ(bits_of(result_of<FilterCall>(cpu, problem)), bits_of(filtered));
  });
  if (const std::optional<std::int64_t> t = live_row(random, problem.padding, rows)) {
    EXPECT_EQ(result_of<SampleCall>(rig, problem.only_row(*t)).tokens[0], sampled.tokens[*t]);
  }
}

// The reference's part here is the draw from logits that filter_logits adjusted beforehand.
void check_adjusted(Rig& rig, std::uint64_t seed, int scale) {
  Random random(seed);
  const std::int64_t columns = random_size(random, scale * kMostElements / 4, {32, 384, 16384});
  const std::int64_t rows = random_size(random, scale * kMostElements / 2 / (columns + 4096));
  const AdjustedProblem problem = AdjustedProblem::random(random, rows, columns);
  SCOPED_TRACE(problem.base);
  const Details actual = details_of(rig, problem);
  on_every_cpu_target(random, [&](Rig& cpu) { EXPECT_EQ(details_of(cpu, problem), actual); });

  SampleProblem beforehand = problem.base;
  beforehand.logits =
      rounded_to(std::exchange(beforehand.dtype, DType::kFloat32), beforehand.logits);
  FilterCall adjusting(rig, beforehand);
  adjusting.filters = {};
  problem.add_to(adjusting.filters, adjusting.stage);
  adjusting.launch();
  beforehand.logits = adjusting.read();
  Rig cpu;
  EXPECT_EQ(actual.tokens, verify(cpu, beforehand).tokens);
}

}  // namespace

const std::array<RandomCase, 6> kRandomCases{
    {{"gate", check_gate},
     {"align", check_align},
     {"route", check_route},
     {"dispatch and combine", check_dispatch_and_combine},
     {"sample and filter_logits", check_sample},
     {"penalties, mask and log-probabilities", check_adjusted}}};

}  // namespace moegraph::test
