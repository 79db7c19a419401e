#pragma once

#include "moegraph/history.h"
#include "ops/sampling_calls.h"
#include "reference/penalties.h"

namespace moegraph::test {

// A call of the sampler with a mask, a bias and penalties. Ids and settings may be wild.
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
  Ints allowed;   // packed; empty for no mask
  Ints bias_ids;  // [T, m]; empty for no bias
  Floats bias_values;
  LogprobsOf logprobs_of = LogprobsOf::kRaw;
  std::int64_t top_count = 0;

  static AdjustedProblem unbiased(Random& random, std::int64_t rows, std::int64_t columns);
  static AdjustedProblem random(Random& random, std::int64_t rows, std::int64_t columns);

  std::int64_t bias_width() const { return std::ssize(bias_ids) / base.rows(); }

  // By the reference.
  std::vector<double> adjusted_row(std::int64_t row) const;

  // Builds the history with `remember`.
  void add_to(Filters& filters, Stage& stage) const;
};

History empty_history(Stage& stage, std::int64_t requests, std::int64_t vocabulary);

// All that a draw gives, with floats as their bits.
struct Details {
  Ints tokens, status, top_ids, kept;
  std::vector<std::uint32_t> logprobs, top_logprobs;

  bool operator==(const Details&) const = default;
};
std::ostream& operator<<(std::ostream& out, const Details& details);

// Asks for everything.
struct ScoredCall : SampleCall {
  ScoredCall(Rig& rig, const AdjustedProblem& problem);
  Floats logprobs() const { return stage.read_floats(out.logprobs.value_or(TensorView{})); }
  TopLogprobs top() const { return out.top.value_or(TopLogprobs{}); }
  Details details() const;
};

Details details_of(Rig& rig, const AdjustedProblem& problem);

}  // namespace moegraph::test
