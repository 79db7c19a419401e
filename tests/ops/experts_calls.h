#pragma once

// Layers of experts, as data, and staged on a device.

#include <ostream>

#include "ops/stage.h"
#include "reference/experts.h"

namespace moegraph::test {

// How the weights are stored. In the two interleaved ways, the rows of gate and up alternate.
enum class Weights : std::uint8_t {
  kRows,
  kTransposed,
  kInterleaved,
  kInterleavedTransposed,
  kFp8,
  kFp4,
  kInt4
};
inline constexpr std::array kAllWeights{
    Weights::kRows, Weights::kTransposed, Weights::kInterleaved, Weights::kInterleavedTransposed,
    Weights::kFp8,  Weights::kFp4,        Weights::kInt4};

struct ExpertsShape {
  std::int64_t rows = 3;
  std::int64_t k = 2;
  std::int64_t experts = 3;
  std::int64_t hidden = 32;
  std::int64_t inner = 32;
};

struct ProjectionData {
  reference::Linear exact;
  std::int64_t inputs = 0;
  // Of quantised weights. FP4's scales are codes too.
  std::vector<std::uint8_t> packed;
  Floats scales;
  Dims scales_shape;
};

struct ExpertsProblem {
  ExpertsShape shape;
  Weights stored = Weights::kRows;
  DType dtype = DType::kFloat32;
  Layout layout = Layout::kContiguous;  // of all but the weights, which it can only misalign
  Floats x;
  Ints ids;
  Floats weights;
  bool is_gated = true;
  ProjectionData gate, up, down;
  ExpertsOptions options;
  RowPadding padding;

  static ExpertsProblem random(Random& random, const ExpertsShape& shape, Weights stored,
                               DType dtype);
  ExpertsProblem only_row(std::int64_t row) const;
  reference::Doubles expected() const;
};

std::ostream& operator<<(std::ostream& out, const ExpertsProblem& problem);

struct ExpertsCall {
  ExpertsCall(Rig& rig, const ExpertsProblem& problem);

  void launch() const {
    experts(x, ids, weights, projections, options, out, workspace, stage.stream());
  }
  Floats read() const;

  Stage stage;
  std::vector<Tensor> memory;
  TensorView x, ids, weights, workspace;
  ExpertWeights projections;
  ExpertsOptions options;
  Mixture out;
};

}  // namespace moegraph::test
