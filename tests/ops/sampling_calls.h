#pragma once

#include <ostream>

#include "moegraph/sample.h"
#include "ops/stage.h"

namespace moegraph::test {

struct SampleProblem {
  std::int64_t columns = 1;
  Floats logits;
  // Each of these three is one value, passed as a host scalar, or one a row, passed as a tensor.
  std::vector<reference::Filter> filters{{}};
  Ints seeds{0};
  Ints positions{0};
  TopPOver over = TopPOver::kTopK;
  std::optional<std::int64_t> vocab_size;
  DType dtype = DType::kFloat32;
  Layout layout = Layout::kContiguous;
  RowPadding padding;

  // Hostile logits, and a mix of settings that reaches every route of the sampler.
  static SampleProblem random(Random& random, std::int64_t rows, std::int64_t columns);
  std::int64_t rows() const { return std::ssize(logits) / columns; }
  reference::Filter filter(std::int64_t row) const { return filters[row % filters.size()]; }
  SampleProblem only_row(std::int64_t row) const;  // of a problem with settings for each row
};
std::ostream& operator<<(std::ostream& out, const SampleProblem& problem);
std::string to_string(const reference::Filter& filter);

struct Sampled {
  Ints tokens;
  Ints status;
};

struct SampleCall {
  SampleCall(Rig& rig, const SampleProblem& problem);
  void launch() const { sample(logits, options, out, stage.stream()); }
  Sampled read() const;

  Stage stage;
  TensorView logits;
  SampleOptions options;
  Samples out;
};

struct FilterCall {
  FilterCall(Rig& rig, const SampleProblem& problem);
  void launch() const { filter_logits(logits, filters, out, stage.stream()); }
  Floats read() const;

  Stage stage;
  TensorView logits;
  Filters filters;
  TensorView out;
};

// The tokens that one row gives over `count` seeds, or over as many positions of one seed.
enum class Vary : std::uint8_t { kSeed, kPosition };
Ints draw(Rig& rig, const SampleProblem& one_row, std::int64_t count, Vary vary = Vary::kSeed);

}  // namespace moegraph::test
