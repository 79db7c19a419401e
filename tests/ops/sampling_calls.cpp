#include "ops/sampling_calls.h"

#include <numeric>
#include "moegraph/detail/format.h"

namespace moegraph::test {
namespace {

using reference::Filter;

ScalarOrTensor<std::int64_t> staged(Stage& stage, const Ints& values) {
  if (values.size() == 1) return values[0];
  return stage.ints(values, {std::ssize(values)}, DType::kInt64);
}

ScalarOrTensor<float> staged(Stage& stage, const Floats& values) {
  if (values.size() == 1) return values[0];
  return stage.floats(values, {std::ssize(values)});
}

Filters staged_filters(Stage& stage, const SampleProblem& problem) {
  const auto setting = [&]<class T>(T Filter::* member) {
    std::vector<T> values;
    values.reserve(problem.filters.size());
    for (const Filter& filter : problem.filters) values.push_back(filter.*member);
    return staged(stage, values);
  };
  return {setting(&Filter::temperature),
          setting(&Filter::top_k),
          setting(&Filter::top_p),
          setting(&Filter::min_p),
          problem.over,
          problem.vocab_size};
}

}  // namespace

SampleProblem SampleProblem::random(Random& random, std::int64_t rows, std::int64_t columns) {
  SampleProblem problem{.columns = columns,
                        .logits = hostile_logits(random, rows, columns),
                        .filters = {},
                        .seeds = {},
                        .positions = {},
                        .over = static_cast<TopPOver>(random.integer(0, 2)),
                        .dtype = pick(random, kFloatTypes),
                        .layout = pick(random, kLayouts)};
  const Ints top_ks{1, 2, 50, 256, 257, columns / 2, columns - 1, columns, INT64_MAX, -1};
  for (std::int64_t t = 0; t < rows; ++t) {
    Filter filter{.temperature = pick(random, Floats{0, 1e-5F, 0.3F, 0.7F, 1, 1, 1, 5, 1e30F})};
    if (random.chance(0.5)) filter.top_k = pick(random, top_ks);
    if (random.chance(0.5)) filter.top_p = pick(random, Floats{0, 0.02F, 0.3F, 0.9F, 0.999F});
    if (random.chance(0.3)) filter.min_p = pick(random, Floats{1e-30F, 0.001F, 0.1F, 1});
    problem.filters.push_back(filter);
    problem.seeds.push_back(static_cast<std::int64_t>(random.bits()));
    problem.positions.push_back(random.integer(0, 100000));
  }
  return problem;
}

SampleProblem SampleProblem::only_row(std::int64_t row) const {
  return {columns,          row_of(logits, row, columns),
          {filter(row)},    {seeds[row]},
          {positions[row]}, over,
          vocab_size,       dtype};
}

std::ostream& operator<<(std::ostream& out, const SampleProblem& problem) {
  return out << detail::formatted("{} [{}, {}], layout {}, top-p over {}", name_of(problem.dtype),
                                  problem.rows(), problem.columns, fmt::underlying(problem.layout),
                                  fmt::underlying(problem.over));
}

std::string to_string(const Filter& filter) {
  return detail::formatted("temperature {}, top_k {}, top_p {}, min_p {}", filter.temperature,
                           filter.top_k, filter.top_p, filter.min_p);
}

SampleCall::SampleCall(Rig& rig, const SampleProblem& problem)
    : stage(rig, problem.layout),
      logits(stage.floats(problem.logits, {problem.rows(), problem.columns}, problem.dtype)),
      options{staged(stage, problem.seeds), staged(stage, problem.positions),
              staged_filters(stage, problem), stage.padding(problem.padding)},
      out{stage.output(DType::kInt64, {problem.rows()}),
          stage.output(DType::kUInt8, {problem.rows()})} {}

Sampled SampleCall::read() const {
  stage.expect_gaps_untouched();
  return {stage.read_ints(out.tokens), stage.read_ints(out.status)};
}

FilterCall::FilterCall(Rig& rig, const SampleProblem& problem)
    : stage(rig, problem.layout),
      logits(stage.floats(problem.logits, {problem.rows(), problem.columns}, problem.dtype)),
      filters(staged_filters(stage, problem)),
      out(stage.output(problem.dtype, logits.shape)) {}

Floats FilterCall::read() const {
  stage.expect_gaps_untouched();
  return stage.read_floats(out);
}

Ints draw(Rig& rig, const SampleProblem& one_row, std::int64_t count, Vary vary) {
  SampleCall call(rig, one_row);
  call.logits.shape[0] = count;
  call.logits.strides[0] = 0;
  Ints steps(count);
  std::iota(steps.begin(), steps.end(), 0);
  (vary == Vary::kSeed ? call.options.seeds : call.options.positions) = staged(call.stage, steps);
  call.out = {call.stage.output(DType::kInt64, {count}), call.stage.output(DType::kUInt8, {count})};
  call.launch();
  return call.read().tokens;
}

}  // namespace moegraph::test
