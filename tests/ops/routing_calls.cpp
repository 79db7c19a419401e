#include "ops/routing_calls.h"

#include <gtest/gtest.h>
#include "moegraph/detail/format.h"

namespace moegraph::test {
namespace {

constexpr std::array kPads{Pad::kFirst, Pad::kMirror, Pad::kSkip};

std::int64_t wild_id(Random& random, std::int64_t experts, DType dtype) {
  // The wide ones are valid ids, or -1, once cut to 32 bits.
  if (dtype == DType::kUInt32) return pick(random, Ints{experts, 0x80000000, 0xFFFFFFFE});
  if (dtype == DType::kInt32) return pick(random, Ints{-1, -2, experts, INT32_MAX, INT32_MIN});
  return pick(random, Ints{-1, -2, experts, 0x100000000, 0xFFFFFFFF, INT64_MIN, INT64_MAX});
}

}  // namespace

GateProblem GateProblem::random(Random& random, std::int64_t rows, std::int64_t experts,
                                std::int64_t k) {
  GateProblem problem{.settings = {.experts = experts,
                                   .k = k,
                                   .scoring = static_cast<Scoring>(random.integer(0, 2)),
                                   .renormalize = random.chance(0.5),
                                   .scale = pick(random, Floats{1, 2.5F, -0.3F}),
                                   .pad = pick(random, kPads)},
                      .logits = hostile_logits(random, rows, experts),
                      .dtype = pick(random, kFloatTypes),
                      .index_dtype = pick(random, kIndexTypes),
                      .bias_dtype = pick(random, kFloatTypes),
                      .layout = pick(random, kLayouts),
                      .padding = RowPadding::random(random, rows)};
  if (random.chance(0.5)) problem.settings.bias = random.normals(experts, 0.1F);
  if (problem.settings.pad == Pad::kSkip && problem.index_dtype == DType::kUInt32) {
    problem.index_dtype = DType::kInt32;
  }
  return problem;
}

std::ostream& operator<<(std::ostream& out, const GateProblem& problem) {
  const reference::GateSettings& s = problem.settings;
  return out << detail::formatted(
             "{} [{}, {}], layout {}, k {}, scoring {}, bias {}, renormalize {}, {} of {} groups "
             "by {}, pad {}",
             name_of(problem.dtype), problem.rows(), s.experts, fmt::underlying(problem.layout),
             s.k, fmt::underlying(s.scoring), !s.bias.empty(), s.renormalize,
             s.top_groups.value_or(s.groups), s.groups, fmt::underlying(s.group_score),
             fmt::underlying(s.pad));
}

GateCall::GateCall(Rig& rig, const GateProblem& problem)
    : stage(rig, problem.layout), k(problem.settings.k) {
  const reference::GateSettings& settings = problem.settings;
  const std::int64_t rows = problem.rows();
  logits = stage.floats(problem.logits, {rows, settings.experts}, problem.dtype);
  options = {.scoring = settings.scoring,
             .renormalize = settings.renormalize,
             .scale = settings.scale,
             .groups = settings.groups,
             .top_groups = settings.top_groups,
             .group_score = settings.group_score,
             .padding = stage.padding(problem.padding),
             .pad = settings.pad};
  if (!settings.bias.empty()) {
    options.bias = stage.floats(settings.bias, {settings.experts}, problem.bias_dtype);
  }
  if (!settings.forced_ids.empty()) {
    options.forced_ids = stage.ints(settings.forced_ids, {rows, k}, problem.forced_dtype);
  }
  out = {stage.output(problem.index_dtype, {rows, k}), stage.output(DType::kFloat32, {rows, k}),
         stage.output(DType::kUInt8, {rows})};
}

reference::Gated GateCall::read() const {
  stage.expect_gaps_untouched();
  return {stage.read_ints(out.ids), stage.read_floats(out.weights), stage.read_ints(out.status)};
}

AlignProblem AlignProblem::random(Random& random, std::int64_t rows, std::int64_t experts,
                                  std::int64_t k) {
  AlignProblem problem{.settings = {.experts = experts,
                                    .k = k,
                                    .block_size = pick(random, Ints{1, 2, 7, 16, 64}),
                                    .pad = pick(random, kPads),
                                    .spare_blocks = pick(random, Ints{0, 0, 3})},
                       .dtype = pick(random, kIndexTypes),
                       .map_dtype = pick(random, std::array{DType::kInt32, DType::kInt64}),
                       .layout = pick(random, kLayouts),
                       .padding = RowPadding::random(random, rows)};
  problem.settings.keep_dropped = problem.settings.pad == Pad::kSkip && random.chance(0.7);
  const auto id_or_wild = [&](double wild, DType dtype) {
    const auto skewed = std::pow(random.uniform(), 3) * static_cast<double>(experts);
    return random.chance(wild) ? wild_id(random, experts, dtype)
                               : experts - 1 - static_cast<std::int64_t>(skewed);
  };
  for (std::int64_t i = 0; i < rows * k; ++i) problem.ids.push_back(id_or_wild(0.1, problem.dtype));
  if (random.chance(0.4)) {
    for (std::int64_t e = 0; e < experts; ++e) {
      problem.settings.expert_map.push_back(id_or_wild(0.3, problem.map_dtype));
    }
  }
  return problem;
}

std::ostream& operator<<(std::ostream& out, const AlignProblem& problem) {
  const reference::AlignSettings& s = problem.settings;
  return out << detail::formatted(
             "{} [{}, {}], layout {}, {} experts, blocks of {}, map {}, keep_dropped {}, pad {}",
             name_of(problem.dtype), problem.rows(), s.k, fmt::underlying(problem.layout),
             s.experts, s.block_size, !s.expert_map.empty(), s.keep_dropped,
             fmt::underlying(s.pad));
}

AlignCall::AlignCall(Rig& rig, const AlignProblem& problem)
    : stage(rig, problem.layout),
      experts(problem.settings.experts),
      block_size(problem.settings.block_size),
      workspace(rig.poisoned(DType::kInt32, {align_workspace_size(experts)})) {
  const reference::AlignSettings& settings = problem.settings;
  const Dims shape{problem.rows(), settings.k};
  ids = stage.ints(problem.ids, shape, problem.dtype);
  options = {.keep_dropped = settings.keep_dropped,
             .padding = stage.padding(problem.padding),
             .pad = settings.pad,
             .dropped_first = settings.dropped_first};
  if (!settings.expert_map.empty()) {
    options.expert_map = stage.ints(settings.expert_map, {experts}, problem.map_dtype);
  }
  const std::int64_t length = reference::sorted_length(shape.product(), settings);
  const auto output = [&](const Dims& dims) { return stage.output(DType::kInt32, dims); };
  out = {output({length}),  output({length / block_size}), output({settings.dropped_first ? 2 : 1}),
         output({experts}), output({experts + 1}),         output(shape),
         output({1})};
}

reference::Aligned AlignCall::read() const {
  stage.expect_gaps_untouched();
  return {stage.read_ints(out.sorted_ids), stage.read_ints(out.block_experts),
          stage.read_ints(out.total),      stage.read_ints(out.counts),
          stage.read_ints(out.offsets),    stage.read_ints(out.slots),
          stage.read_ints(out.invalid)};
}

void launch_route(const GateCall& gating, const AlignCall& aligning) {
  route(gating.logits, gating.k, aligning.block_size,
        {gating.options, aligning.options.expert_map, aligning.options.keep_dropped,
         aligning.options.dropped_first},
        gating.out, aligning.out, aligning.workspace, gating.stage.stream());
}

void expect_same(const reference::Gated& actual, const reference::Gated& expected) {
  EXPECT_EQ(actual.ids, expected.ids);
  EXPECT_EQ(bits_of(actual.weights), bits_of(expected.weights));
  EXPECT_EQ(actual.status, expected.status);
}

void expect_same(const reference::Aligned& actual, const reference::Aligned& expected) {
  EXPECT_EQ(actual.sorted_ids, expected.sorted_ids);
  EXPECT_EQ(actual.block_experts, expected.block_experts);
  EXPECT_EQ(actual.total, expected.total);
  EXPECT_EQ(actual.counts, expected.counts);
  EXPECT_EQ(actual.offsets, expected.offsets);
  EXPECT_EQ(actual.slots, expected.slots);
  EXPECT_EQ(actual.invalid, expected.invalid);
}

}  // namespace moegraph::test
