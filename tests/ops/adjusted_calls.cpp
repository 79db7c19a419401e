#include "ops/adjusted_calls.h"

#include <gtest/gtest.h>

#include <set>

namespace moegraph::test {
namespace {

std::int64_t words_for(std::int64_t tokens) { return (tokens + 31) / 32; }

}  // namespace

AdjustedProblem AdjustedProblem::unbiased(Random& random, std::int64_t rows, std::int64_t columns) {
  AdjustedProblem problem{.base = SampleProblem::random(random, rows, columns), .history_size = 3};
  problem.logprobs_of = random.chance(0.5) ? LogprobsOf::kRaw : LogprobsOf::kProcessed;
  const auto last = static_cast<int>(columns) - 1;
  for (int i = 0; i < 600; ++i) {
    const Ints ids{random.integer(0, last),
                   random.integer(0, last),
                   random.integer(0, std::min(last, 5)),
                   last,
                   columns,
                   -1};
    problem.past.push_back({random.integer(-1, 3), pick(random, ids), random.chance(0.3)});
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    problem.requests.push_back(pick(random, Ints{0, 1, 2, 2, 3, -1, INT64_MAX}));
    problem.penalties.push_back({pick(random, Floats{1, 1.3F, 0.5F, 2, 0, -1, kNaN, kInf}),
                                 pick(random, Floats{0, 0.25F, -0.125F, kNaN, 3e38F}),
                                 pick(random, Floats{0, 1.5F, -2, -kInf})});
  }
  for (std::int64_t row = random.chance(0.7) ? 0 : rows; row < rows; ++row) {
    const double density = pick(random, std::array{0.0, 0.02, 0.5, 0.5, 1.0});
    for (std::int64_t word = 0; word < words_for(columns); ++word) {
      std::uint32_t bits = 0;
      for (int bit = 0; bit < 32; ++bit) bits |= random.chance(density) ? 1U << bit : 0;
      problem.allowed.push_back(static_cast<std::int32_t>(bits));
    }
  }
  return problem;
}

AdjustedProblem AdjustedProblem::random(Random& random, std::int64_t rows, std::int64_t columns) {
  AdjustedProblem problem = unbiased(random, rows, columns);
  const auto last = static_cast<int>(columns) - 1;
  const std::int64_t width = pick(random, Ints{0, 0, 1, 9, 70});
  for (std::int64_t i = 0; i < rows * width; ++i) {
    const std::int64_t any = random.integer(0, last);
    problem.bias_ids.push_back(pick(
        random, Ints{any, any, any, any % 6, last, columns, -1, any + (1LL << 32), INT64_MIN}));
    const float usual = static_cast<float>(random.integer(-64, 64)) / 8;
    problem.bias_values.push_back(
        random.chance(0.95) ? usual : pick(random, Floats{-kInf, -kInf, kInf, kNaN, -3e38F}));
  }
  problem.top_count = pick(random, Ints{0, 1, 5, 20, kMaxTopLogprobs});
  return problem;
}

std::vector<double> AdjustedProblem::adjusted_row(std::int64_t row) const {
  std::set<std::int64_t> prompt;
  Ints times(base.columns);
  for (const Token& token : past) {
    if (token.request != requests[row] || token.request < 0 || token.request >= history_size)
      continue;
    if (token.in_prompt) prompt.insert(token.id);
    if (!token.in_prompt && token.id >= 0 && token.id < base.columns) ++times[token.id];
  }
  Floats logits = rounded_to(base.dtype, row_of(base.logits, row, base.columns));
  for (std::int64_t i = row * bias_width(); i < (row + 1) * bias_width(); ++i) {
    if (bias_ids[i] < 0 || bias_ids[i] >= base.columns) continue;
    logits[bias_ids[i]] = reference::biased(logits[bias_ids[i]], bias_values[i]);
  }
  std::vector<double> adjusted;
  for (std::int64_t id = 0; id < base.columns; ++id) {
    const bool banned =
        !allowed.empty() && (allowed[row * words_for(base.columns) + id / 32] >> id % 32 & 1) == 0;
    adjusted.push_back(
        banned ? -std::numeric_limits<double>::infinity()
               : reference::penalized(logits[id], penalties[row], prompt.contains(id), times[id]));
  }
  return adjusted;
}

History empty_history(Stage& stage, std::int64_t requests, std::int64_t vocabulary) {
  const auto zeros = [&](std::int64_t width) {
    return stage.ints(Ints(requests * width), {requests, width});
  };
  return {zeros(words_for(vocabulary)), zeros(vocabulary)};
}

void AdjustedProblem::add_to(Filters& filters, Stage& stage) const {
  const auto column = [&](const Ints& values) {
    return stage.ints(values, {std::ssize(values)}, DType::kInt64);
  };
  const History history = empty_history(stage, history_size, base.columns);
  for (const bool prompt : {true, false}) {
    Ints ids;
    Ints owners;
    for (const Token& token : past) {
      if (token.in_prompt != prompt) continue;
      ids.push_back(token.id);
      owners.push_back(token.request);
    }
    remember(history, column(ids), {.requests = column(owners), .prompt = prompt}, stage.stream());
  }
  const auto setting = [&](float reference::Penalty::* member) {
    Floats values;
    for (const reference::Penalty& penalty : penalties) values.push_back(penalty.*member);
    return stage.floats(values, {base.rows()});
  };
  filters.penalties = {history, column(requests), setting(&reference::Penalty::repetition),
                       setting(&reference::Penalty::frequency),
                       setting(&reference::Penalty::presence)};
  if (!allowed.empty())
    filters.allowed = stage.ints(allowed, {base.rows(), words_for(base.columns)});
  if (!bias_ids.empty()) {
    const Dims shape{base.rows(), bias_width()};
    filters.logit_bias = {stage.ints(bias_ids, shape, DType::kInt64),
                          stage.floats(bias_values, shape)};
  }
}

ScoredCall::ScoredCall(Rig& rig, const AdjustedProblem& problem) : SampleCall(rig, problem.base) {
  problem.add_to(options.filters, stage);
  options.logprobs_of = problem.logprobs_of;
  out.logprobs = stage.output(DType::kFloat32, {problem.base.rows()});
  const Dims places{problem.base.rows(), problem.top_count};
  out.top = {stage.output(DType::kInt64, places), stage.output(DType::kFloat32, places)};
  out.kept = stage.output(DType::kInt32, {problem.base.rows(), words_for(problem.base.columns)});
}

Details ScoredCall::details() const {
  const Sampled sampled = read();
  return {sampled.tokens,
          sampled.status,
          stage.read_ints(top().ids),
          stage.read_ints(out.kept.value_or(TensorView{})),
          bits_of(logprobs()),
          bits_of(stage.read_floats(top().logprobs))};
}

Details details_of(Rig& rig, const AdjustedProblem& problem) {
  const ScoredCall call(rig, problem);
  call.launch();
  return call.details();
}

std::ostream& operator<<(std::ostream& out, const Details& d) {
  return out << testing::PrintToString(
             std::tie(d.tokens, d.status, d.logprobs, d.top_ids, d.top_logprobs, d.kept));
}

}  // namespace moegraph::test
