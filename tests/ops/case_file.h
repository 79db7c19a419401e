#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "ops/routing_calls.h"
#include "ops/sampling_calls.h"

namespace moegraph::test {

// An entry of tests/cases.json. An argument or an expectation that is not known here fails the
// test.
class Case {
 public:
  static std::vector<Case> load_all();

  std::string name() const;
  std::string operation() const;
  std::optional<std::string> refusal() const;

  GateProblem gate_problem() const;
  AlignProblem align_problem() const;
  // The rows, stacked once for each seed.
  SampleProblem sample_problem(int seeds) const;

  void expect(const reference::Gated& actual) const;
  // Padded rows lengthen sorted_ids and block_experts, and change the filler.
  void expect(const reference::Aligned& actual, std::int64_t padded_rows) const;
  void expect(const Sampled& actual) const;

 private:
  std::shared_ptr<const nlohmann::json> entry_;
};

}  // namespace moegraph::test
