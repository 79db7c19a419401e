#pragma once

// A problem is an operation's input as host values; a call is that problem staged on a device.

#include <ostream>

#include "moegraph/route.h"
#include "ops/stage.h"

namespace moegraph::test {

struct GateProblem {
  reference::GateSettings settings;
  Floats logits;
  DType dtype = DType::kFloat32;
  DType index_dtype = DType::kInt32;
  DType bias_dtype = DType::kFloat32;
  DType forced_dtype = DType::kInt64;
  Layout layout = Layout::kContiguous;
  RowPadding padding;

  // Hostile logits, and every option but groups and forced ids drawn at random.
  static GateProblem random(Random& random, std::int64_t rows, std::int64_t experts,
                            std::int64_t k);
  std::int64_t rows() const { return std::ssize(logits) / settings.experts; }
};
std::ostream& operator<<(std::ostream& out, const GateProblem& problem);

struct GateCall {
  GateCall(Rig& rig, const GateProblem& problem);
  void launch() const { gate(logits, k, options, out, stage.stream()); }
  reference::Gated read() const;

  Stage stage;
  TensorView logits;
  std::int64_t k;
  GateOptions options;
  Gating out;
};

struct AlignProblem {
  reference::AlignSettings settings;
  Ints ids;
  DType dtype = DType::kInt32;
  DType map_dtype = DType::kInt32;
  Layout layout = Layout::kContiguous;
  RowPadding padding;

  // Skewed ids with wild ones among them, and every option drawn at random.
  static AlignProblem random(Random& random, std::int64_t rows, std::int64_t experts,
                             std::int64_t k);
  std::int64_t rows() const { return std::ssize(ids) / settings.k; }
};
std::ostream& operator<<(std::ostream& out, const AlignProblem& problem);

struct AlignCall {
  AlignCall(Rig& rig, const AlignProblem& problem);
  void launch() const { align(ids, experts, block_size, options, out, workspace, stage.stream()); }
  reference::Aligned read() const;

  Stage stage;
  TensorView ids;
  std::int64_t experts;
  std::int64_t block_size;
  AlignOptions options;
  Alignment out;
  Tensor workspace;  // poisoned
};

// As an engine has it, which is what the lean kernels are for.
inline GateProblem contiguous(GateProblem problem) {
  problem.layout = Layout::kContiguous;
  if (problem.bias_dtype == DType::kFloat64) problem.bias_dtype = DType::kFloat32;
  return problem;
}
inline AlignProblem contiguous(AlignProblem problem) {
  problem.layout = Layout::kContiguous;
  return problem;
}

// Of the second call it takes all but the ids and the padding.
void launch_route(const GateCall& gating, const AlignCall& aligning);

void expect_same(const reference::Gated& actual, const reference::Gated& expected);
void expect_same(const reference::Aligned& actual, const reference::Aligned& expected);

}  // namespace moegraph::test
