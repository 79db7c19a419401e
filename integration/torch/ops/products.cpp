#include "moegraph/detail/projections.h"
#include "moegraph/experts.h"
#include "ops/operations.h"

namespace moegraph::python {
namespace {

// The names are those of the argument and of its three fields.
Projection read_projection(Arguments& args, const std::array<const char*, 4>& names) {
  const nb::handle tuple = args.tuple(names[0], args[names[0]], kinds.projection.type);
  const auto optional = [&](int field) -> std::optional<TensorView> {
    if (tuple[field].is_none()) return std::nullopt;
    return args.tensor(names[field + 1], tuple[field], Use::kRead);
  };
  return {args.tensor(names[1], tuple[0], Use::kRead), optional(1), optional(2)};
}

nb::object call_experts(Arguments& args) {
  const TensorView x = args.input("x");
  const TensorView ids = args.input("ids");
  const TensorView weights = args.input("weights");
  ExpertWeights projections{
      .up = read_projection(args, {"up", "up.weight", "up.bias", "up.scales"}),
      .down = read_projection(args, {"down", "down.weight", "down.bias", "down.scales"})};
  if (!args["gate"].is_none()) {
    projections.gate = read_projection(args, {"gate", "gate.weight", "gate.bias", "gate.scales"});
  }
  ExpertsOptions options{
      .activation = args.choice<Activation>("activation", {"silu", "gelu_tanh", "relu2"}),
      .alpha = args.real("alpha"),
      .up_offset = args.real("up_offset"),
      .padding = read_padding(args)};
  if (!args["gate_limit"].is_none())
    options.gate_limit = args.real("gate_limit", "a float or None");
  if (!args["up_limit"].is_none()) options.up_limit = args.real("up_limit", "a float or None");
  Result result(args, kinds.mixture, args["out"]);
  const Mixture out{result.next("out.output", x.dtype, {size(x, 0), size(x, 1)}),
                    result.next("out.invalid_ids", DType::kInt32, {size(x, 0)})};
  const std::int64_t pairs = size(ids, 0) * size(ids, 1);
  const auto workspace = args.output("workspace", nb::none(), x.dtype,
                                     {pairs <= kMaxExpertPairs ? pairs : 0,
                                      within(size(projections.up.weight, 1, 3), kMaxFeatures)});
  args.run([&](Stream stream) {
    experts(x, ids, weights, projections, options, out, workspace.second, stream);
  });
  return result.finish();
}

nb::object call_linear(Arguments& args) {
  const TensorView x = args.input("x");
  const Projection projection = read_projection(
      args, {"projection", "projection.weight", "projection.bias", "projection.scales"});
  const Padding padding = read_padding(args);
  const auto out =
      args.output("out", args["out"], x.dtype, {size(x, 0), size(projection.weight, 1, 3)});
  args.run([&](Stream stream) { detail::linear(x, projection, padding, out.second, stream); });
  return out.first;
}

nb::object call_dequantize_into(Arguments& args) {
  const TensorView weight = args.input("weight");
  const TensorView scales = args.input("scales");
  const TensorView out = args.tensor("target", args["target"], Use::kWritten);
  args.run([&](Stream stream) { detail::dequantize(weight, scales, out, stream); });
  return nb::none();
}

}  // namespace

void bind_products(nb::module_& module) {
  bind_operation(module, "experts", call_experts);
  bind_operation(module, "linear", call_linear);
  bind_operation(module, "dequantize_into", call_dequantize_into);
}

}  // namespace moegraph::python
