#include "moegraph/experts.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/checks.h"
#include "common/submit.h"
#include "experts/params.h"
#include "moegraph/detail/projections.h"

namespace moegraph {
namespace detail {
namespace {

constexpr std::array kQuantizedTypes{DType::kFloat8E4M3, DType::kUInt8, DType::kInt32};
constexpr std::array kScaleTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kUInt8};

std::int64_t weights_per_element(DType dtype) {
  return dtype == DType::kUInt8 ? 2 : dtype == DType::kInt32 ? 8 : 1;
}

Cube cube_of(const TensorView& view) {
  const int bytes = size_of(view.dtype);
  return {static_cast<const char*>(view.data), view.strides[0] * bytes, view.strides[1] * bytes,
          view.strides[2] * bytes};
}

// The names of a projection's tensors, for errors.
struct Names {
  const char* weight;
  const char* bias;
  const char* scales;
};

Scales check_scales(const Checker& check, const char* name, const TensorView& scales,
                    const Matrices& of) {
  check.input(name, scales, kScaleTypes, {{"E", of.experts}, {"out / height"}, {"in / width"}});
  const std::int64_t rows = scales.shape[1];
  const std::int64_t blocks = scales.shape[2];
  if (rows == 0 || of.outputs % rows != 0 || blocks == 0 ||
      of.inputs % (blocks * kScaleWidth) != 0) {
    check.fail(
        "{} has shape {}; expected it to cut {} by {} weights into equal blocks, a multiple of {} "
        "wide",
        name, to_string(scales.shape), of.outputs, of.inputs, kScaleWidth);
  }
  const auto height = static_cast<int>(of.outputs / rows);
  return {.cube = cube_of(scales),
          .dtype = scales.dtype,
          .blocks = static_cast<int>(blocks),
          .height = height,
          .by_height = Divisor(height),
          .by_words = Divisor(static_cast<int>(of.row_bytes / 4 / blocks))};
}

// The axes count weights, however they are packed.
Matrices check_projection(const Checker& check, const Names& names, const Projection& projection,
                          DType x_dtype, Axis experts, Axis outputs, Axis inputs) {
  const TensorView& weight = projection.weight;
  const std::array dtypes{x_dtype, kQuantizedTypes[0], kQuantizedTypes[1], kQuantizedTypes[2]};
  check.input(names.weight, weight, dtypes, {experts, outputs, {inputs.name}});
  const std::int64_t width = weight.shape[2] * weights_per_element(weight.dtype);
  if (inputs.size != Axis::kAny && width != inputs.size) {
    check.fail("{} has shape {} of {}, which is {} weights a row; expected {}={}", names.weight,
               to_string(weight.shape), name_of(weight.dtype), width, inputs.name, inputs.size);
  }
  if (weight.numel() == 0 || weight.shape[0] > kMaxExperts ||
      std::max(weight.shape[1], width) > kMaxFeatures) {
    check.fail("{} has shape {}; expected 1 to {} experts, with 1 to {} inputs and outputs",
               names.weight, to_string(weight.shape), kMaxExperts, kMaxFeatures);
  }
  Matrices matrices{.format = format_of(weight.dtype),
                    .experts = static_cast<int>(weight.shape[0]),
                    .outputs = static_cast<int>(weight.shape[1]),
                    .inputs = static_cast<int>(width),
                    .row_bytes = static_cast<int>(weight.shape[2] * size_of(weight.dtype)),
                    .has_contiguous_rows = weight.strides[2] == 1 || weight.shape[2] == 1,
                    .weights = cube_of(weight)};
  if (projection.bias) {
    check.input(names.bias, *projection.bias, kActivationTypes,
                {{"E", matrices.experts}, {outputs.name, matrices.outputs}});
    matrices.bias = AnyStrided(*projection.bias);
  }
  if (projection.scales.has_value() == (weight.dtype == x_dtype)) {
    check.fail("{} is {} for a weight of {}; expected scales with quantised weights, and only then",
               names.scales, projection.scales ? "given" : "missing", name_of(weight.dtype));
  }
  if (projection.scales) {
    if (!matrices.has_contiguous_rows) {
      check.fail("{} has strides {}; expected contiguous rows of quantised weights", names.weight,
                 to_string(weight.strides));
    }
    matrices.scales = check_scales(check, names.scales, *projection.scales, matrices);
  }
  return matrices;
}

bool rows_alternate(const Cube& gate, const Cube& up) {
  const std::intptr_t apart =
      reinterpret_cast<std::intptr_t>(up.data) - reinterpret_cast<std::intptr_t>(gate.data);
  return gate.row_stride == 2 * apart && gate.row_stride == up.row_stride &&
         gate.expert_stride == up.expert_stride && gate.column_stride == up.column_stride;
}

Activator check_activation(const Checker& check, const ExpertsOptions& options) {
  check.in_range("activation", static_cast<int>(options.activation), 0,
                 static_cast<int>(Activation::kRelu2));
  for (const auto& [name, value] :
       {std::pair{"alpha", options.alpha}, {"up_offset", options.up_offset}}) {
    if (!std::isfinite(value)) check.fail("{} is {}; expected a finite number", name, value);
  }
  for (const auto& [name, value] :
       {std::pair{"gate_limit", options.gate_limit}, {"up_limit", options.up_limit}}) {
    if (!(value > 0)) check.fail("{} is {}; expected more than 0", name, value);
  }
  if (options.alpha != 1 && options.activation != Activation::kSilu) {
    check.fail("alpha is {}; expected 1, unless the activation is SiLU", options.alpha);
  }
  return {options.activation, options.alpha, options.gate_limit, options.up_limit,
          options.up_offset};
}

}  // namespace

void linear(const TensorView& x, const Projection& projection, const Padding& padding,
            const TensorView& out, Stream stream) {
  const Checker check("linear", stream.device());
  check.input("x", x, kActivationTypes, {{"T"}, {"in"}});
  const std::int64_t rows = x.shape[0];
  check.in_range("T, the length of x,", rows, 0, kMaxExpertPairs);
  const Matrices matrices =
      check_projection(check, {"projection.weight", "projection.bias", "projection.scales"},
                       projection, x.dtype, {"", 1}, {"out"}, {"in", x.shape[1]});
  const RowMask mask = check_padding(check, padding, rows);
  check.output("out", out, std::array{x.dtype}, {{"T", rows}, {"out", matrices.outputs}});
  if (rows == 0) return;
  submit(ProductParams{.matrices = {matrices},
                       .x = AnyStrided(x),
                       .rows = static_cast<int>(rows),
                       .k = 1,
                       .mask = mask,
                       .out = AnyStrided(out)},
         stream);
}

void dequantize(const TensorView& weight, const TensorView& scales, const TensorView& out,
                Stream stream) {
  const Checker check("dequantize", stream.device());
  check.input("weight", weight, kQuantizedTypes, {{"E"}, {"out"}, {"in"}});
  const Matrices matrices =
      check_projection(check, {"weight", "", "scales"}, {.weight = weight, .scales = scales},
                       DType::kFloat32, {"E"}, {"out"}, {"in"});
  check.output("out", out, kActivationTypes,
               {{"E * out", weight.shape[0] * weight.shape[1]}, {"in", matrices.inputs}});
  submit(DequantizeParams{matrices, AnyStrided(out)}, stream);
}

}  // namespace detail

void experts(const TensorView& x, const TensorView& ids, const TensorView& weights,
             const ExpertWeights& projections, const ExpertsOptions& options, const Mixture& out,
             const TensorView& workspace, Stream stream) {
  using detail::AnyStrided, detail::Axis, detail::Checker, detail::Matrices, detail::ProductParams;
  const Checker check("experts", stream.device());
  check.input("x", x, detail::kActivationTypes, {{"T"}, {"H"}});
  const Axis rows{"T", x.shape[0]};
  const Axis hidden{"H", x.shape[1]};
  check.input("ids", ids, detail::kIdTypes, {rows, {"k"}});
  const Axis picks{"k", ids.shape[1]};
  check.in_range("k, the width of ids,", picks.size, 1, kMaxPicks);
  check.in_range("T * k, the size of ids,", ids.numel(), 0, kMaxExpertPairs);
  check.input("weights", weights, detail::kFloat32Type, {rows, picks});

  const Matrices up = detail::check_projection(check, {"up.weight", "up.bias", "up.scales"},
                                               projections.up, x.dtype, {"E"}, {"I"}, hidden);
  const Axis count{"E", up.experts};
  const Axis inner{"I", up.outputs};
  const Matrices down = detail::check_projection(check, {"down.weight", "down.bias", "down.scales"},
                                                 projections.down, x.dtype, count, hidden, inner);
  ProductParams first{.matrices = {up},
                      .x = AnyStrided(x),
                      .ids = AnyStrided(ids),
                      .rows = static_cast<int>(rows.size),
                      .k = static_cast<int>(picks.size),
                      .mask = detail::check_padding(check, options.padding, rows.size),
                      .activates = true,
                      .activator = detail::check_activation(check, options),
                      .out = AnyStrided(workspace)};
  if (const std::optional<Projection>& gate = projections.gate) {
    if (gate->weight.dtype != projections.up.weight.dtype) {
      check.fail("gate.weight has dtype {}; expected {}, that of up.weight",
                 name_of(gate->weight.dtype), name_of(projections.up.weight.dtype));
    }
    first.matrices = {detail::check_projection(check, {"gate.weight", "gate.bias", "gate.scales"},
                                               *gate, x.dtype, count, inner, hidden),
                      up};
    first.is_gated = true;
    first.is_interleaved =
        !gate->scales && detail::rows_alternate(first.first().weights, up.weights);
  } else if (std::isfinite(options.up_limit) || options.up_offset != 0) {
    check.fail("up_limit or up_offset is set; expected them only with a gate");
  }
  check.output("out.output", out.output, std::array{x.dtype}, {rows, hidden});
  check.output("out.invalid_ids", out.invalid_ids, detail::kInt32Type, {rows});
  check.output("workspace", workspace, std::array{x.dtype}, {{"T * k", ids.numel()}, inner});
  if (rows.size == 0) return;

  detail::submit(first, stream);
  detail::submit(ProductParams{.matrices = {down},
                               .x = first.out,
                               .x_is_by_pair = true,
                               .ids = first.ids,
                               .rows = first.rows,
                               .k = first.k,
                               .mask = first.mask,
                               .weights = detail::Strided<const float>(weights),
                               .invalid_ids = detail::Strided<std::int32_t>(out.invalid_ids),
                               .out = AnyStrided(out.output)},
                 stream);
}

}  // namespace moegraph
