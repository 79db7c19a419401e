#include "ops/experts_calls.h"

#include <algorithm>
#include <cmath>

namespace moegraph::test {
namespace {

bool is_quantized(Weights stored) { return stored >= Weights::kFp8; }

void quantize_at_random(Random& random, Weights stored, std::int64_t experts, DType scale_dtype,
                        ProjectionData& data) {
  const std::int64_t outputs = data.exact.outputs;
  const std::int64_t height = stored == Weights::kFp8 ? 16 : 1;
  const std::int64_t width = data.inputs % 96 == 0 ? 96 : 32;
  data.scales_shape = {experts, outputs / height, data.inputs / width};
  for (std::int64_t i = 0; i < data.scales_shape.product(); ++i) {
    const float size = stored == Weights::kFp8 ? 1e-3F : 0.03F;
    data.scales.push_back(stored == Weights::kFp4 ? static_cast<float>(random.integer(120, 123))
                                                  : random.normal(size));
  }
  data.scales = rounded_to(scale_dtype, data.scales);
  for (std::int64_t i = 0; i < experts * outputs * data.inputs; ++i) {
    const float scale =
        data.scales[i / data.inputs / height * (data.inputs / width) + i % data.inputs / width];
    int code = random.integer(0, 15);
    if (stored == Weights::kFp8) {
      code = random.integer(0, 126) + 128 * (code % 2);
      data.packed.push_back(static_cast<std::uint8_t>(code));
      data.exact.weights.push_back(reference::e4m3(code) * scale);
      continue;
    }
    if (i % 2 == 0) data.packed.push_back(0);
    data.packed.back() |= static_cast<std::uint8_t>(code << (i % 2 * 4));
    data.exact.weights.push_back(stored == Weights::kInt4
                                     ? (code - 8) * double{scale}
                                     : reference::e2m1(code) *
                                           reference::e8m0(static_cast<int>(scale)));
  }
}

ProjectionData random_projection(Random& random, const ExpertsProblem& problem,
                                 std::int64_t outputs, std::int64_t inputs) {
  const std::int64_t experts = problem.shape.experts;
  ProjectionData data{.exact = {.outputs = outputs}, .inputs = inputs};
  if (random.chance(0.5))
    data.exact.bias = rounded_to(problem.dtype, random.normals(experts * outputs));
  if (is_quantized(problem.stored)) {
    quantize_at_random(random, problem.stored, experts, problem.dtype, data);
    return data;
  }
  const float deviation = 1 / std::sqrt(static_cast<float>(inputs));
  const Floats values =
      rounded_to(problem.dtype, random.normals(experts * outputs * inputs, deviation));
  data.exact.weights.assign(values.begin(), values.end());
  return data;
}

// Stages `parts` in one tensor, with their rows in turn.
std::vector<TensorView> stage_plain(Rig& rig, const ExpertsProblem& problem,
                                    const std::vector<const ProjectionData*>& parts,
                                    std::vector<Tensor>& memory) {
  const std::int64_t count = std::ssize(parts);
  const Dims shape{problem.shape.experts, parts[0]->exact.outputs, parts[0]->inputs};
  const bool is_transposed =
      problem.stored == Weights::kTransposed || problem.stored == Weights::kInterleavedTransposed;
  const std::int64_t apart = is_transposed ? 1 : shape[2];
  const Dims strides{count * shape[1] * shape[2], count * apart,
                     is_transposed ? count * shape[1] : 1};
  const std::int64_t start = problem.layout == Layout::kMisaligned ? 1 : 0;
  Floats values(start + count * shape.product(), kNaN);
  for (std::int64_t part = 0; part < count; ++part) {
    for (std::int64_t i = 0; i < shape.product(); ++i) {
      const std::int64_t row = i / shape[2];
      values[start + part * apart + row / shape[1] * strides[0] + row % shape[1] * strides[1] +
             i % shape[2] * strides[2]] = static_cast<float>(parts[part]->exact.weights[i]);
    }
  }
  const Tensor& all =
      memory.emplace_back(rig.upload_floats(values, {std::ssize(values)}, problem.dtype));
  std::vector<TensorView> views;
  views.reserve(parts.size());
  for (std::int64_t part = 0; part < count; ++part) {
    views.push_back(restrided(all, shape, strides, start + part * apart));
  }
  return views;
}

Projection stage_quantized(Rig& rig, const ExpertsProblem& problem, const ProjectionData& data,
                           std::vector<Tensor>& memory) {
  const DType dtype = problem.stored == Weights::kFp8   ? DType::kFloat8E4M3
                      : problem.stored == Weights::kFp4 ? DType::kUInt8
                                                        : DType::kInt32;
  const std::int64_t rows = problem.shape.experts * data.exact.outputs;
  const std::int64_t width = std::ssize(data.packed) / size_of(dtype) / rows;
  const std::int64_t start = problem.layout == Layout::kMisaligned ? 1 : 0;
  std::vector<std::uint8_t> bytes(start * size_of(dtype), 0xFF);
  bytes.insert(bytes.end(), data.packed.begin(), data.packed.end());
  const Tensor weight = restrided(rig.upload(bytes, {start + rows * width}, dtype),
                                  {problem.shape.experts, data.exact.outputs, width},
                                  {data.exact.outputs * width, width, 1}, start);
  const Tensor scales =
      problem.stored == Weights::kFp4
          ? rig.upload(std::vector<std::uint8_t>(data.scales.begin(), data.scales.end()),
                       data.scales_shape)
          : rig.upload_floats(data.scales, data.scales_shape, problem.dtype);
  memory.insert(memory.end(), {weight, scales});
  return {.weight = static_cast<const TensorView&>(weight),
          .scales = static_cast<const TensorView&>(scales)};
}

}  // namespace

ExpertsProblem ExpertsProblem::random(Random& random, const ExpertsShape& shape, Weights stored,
                                      DType dtype) {
  ExpertsProblem problem{.shape = shape, .stored = stored, .dtype = dtype};
  problem.x = rounded_to(dtype, random.normals(shape.rows * shape.hidden));
  const auto ids = random.integers(shape.rows * shape.k, 0, static_cast<int>(shape.experts) - 1);
  problem.ids.assign(ids.begin(), ids.end());
  problem.weights = random.normals(shape.rows * shape.k);
  problem.gate = random_projection(random, problem, shape.inner, shape.hidden);
  problem.up = random_projection(random, problem, shape.inner, shape.hidden);
  problem.down = random_projection(random, problem, shape.hidden, shape.inner);
  return problem;
}

ExpertsProblem ExpertsProblem::only_row(std::int64_t row) const {
  ExpertsProblem alone = *this;
  alone.shape.rows = 1;
  alone.x = row_of(x, row, shape.hidden);
  alone.ids = row_of(ids, row, shape.k);
  alone.weights = row_of(weights, row, shape.k);
  return alone;
}

reference::Doubles ExpertsProblem::expected() const {
  reference::Doubles sums(shape.rows * shape.hidden);
  const std::vector<bool> padded = padding.mask(shape.rows);
  for (std::int64_t pair = 0; pair < std::ssize(ids); ++pair) {
    const std::int64_t row = pair / shape.k;
    if (padded[row] || ids[pair] < 0 || ids[pair] >= shape.experts) continue;
    const Floats input = row_of(x, row, shape.hidden);
    const reference::Doubles y =
        reference::expert(is_gated ? &gate.exact : nullptr, up.exact, down.exact, options,
                          ids[pair], {input.begin(), input.end()});
    for (std::int64_t i = 0; i < shape.hidden; ++i)
      sums[row * shape.hidden + i] += weights[pair] * y[i];
  }
  return sums;
}

std::ostream& operator<<(std::ostream& out, const ExpertsProblem& problem) {
  return out << problem.shape.rows << " rows of " << problem.shape.hidden << " "
             << name_of(problem.dtype) << " through " << problem.shape.inner << ", weights "
             << static_cast<int>(problem.stored) << ", layout " << static_cast<int>(problem.layout);
}

ExpertsCall::ExpertsCall(Rig& rig, const ExpertsProblem& problem)
    : stage(rig, problem.layout), options(problem.options) {
  const ExpertsShape& shape = problem.shape;
  x = stage.floats(problem.x, {shape.rows, shape.hidden}, problem.dtype);
  ids = stage.ints(problem.ids, {shape.rows, shape.k}, DType::kInt64);
  weights = stage.floats(problem.weights, {shape.rows, shape.k});
  options.padding = stage.padding(problem.padding);
  out = {stage.output(problem.dtype, {shape.rows, shape.hidden}),
         stage.output(DType::kInt32, {shape.rows})};
  workspace = stage.output(problem.dtype, {shape.rows * shape.k, shape.inner});

  const auto staged = [&](const ProjectionData& data) {
    Projection projection = is_quantized(problem.stored)
                                ? stage_quantized(rig, problem, data, memory)
                                : Projection{stage_plain(rig, problem, {&data}, memory)[0]};
    if (!data.exact.bias.empty()) {
      projection.bias =
          stage.floats(data.exact.bias, {shape.experts, data.exact.outputs}, problem.dtype);
    }
    return projection;
  };
  projections = {staged(problem.gate), staged(problem.up), staged(problem.down)};
  if (problem.stored == Weights::kInterleaved ||
      problem.stored == Weights::kInterleavedTransposed) {
    const auto both = stage_plain(rig, problem, {&problem.gate, &problem.up}, memory);
    projections.gate->weight = both[0];
    projections.up.weight = both[1];
  }
  if (!problem.is_gated) projections.gate.reset();
}

Floats ExpertsCall::read() const {
  stage.expect_gaps_untouched();
  return stage.read_floats(out.output);
}

}  // namespace moegraph::test
