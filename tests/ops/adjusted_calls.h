#pragma once

#include "moegraph/history.h"
#include "ops/sampling_calls.h"
#include "reference/penalties.h"

namespace moegraph::test {

// A call of the sampler with a mask and penalties. Ids and settings may be wild.
struct AdjustedProblem {
  struct Token {
    std::int64_t request;
    std::int64_t id;
    bool in_prompt;
  };

  SampleProblem base;
  std::int64_t history_size = 1;
  std::vector<Token> past;
  Ints requests;
  std::vector<reference::Penalty> penalties;
  Ints allowed;  // packed; empty for no mask
  LogprobsOf logprobs_of = LogprobsOf::kRaw;

  static AdjustedProblem random(Random& random, std::int64_t rows, std::int64_t columns);

  // By the reference.
  std::vector<double> adjusted_row(std::int64_t row) const;

  // Builds the history with `remember`.
  void add_to(Filters& filters, Stage& stage) const;
};

History empty_history(Stage& stage, std::int64_t requests, std::int64_t vocabulary);

struct ScoredCall : SampleCall {
  ScoredCall(Rig& rig, const AdjustedProblem& problem);
  Floats logprobs() const { return stage.read_floats(out.logprobs.value_or(TensorView{})); }
};

}  // namespace moegraph::test
