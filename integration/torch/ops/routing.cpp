#include "moegraph/detail/format.h"
#include "moegraph/detail/portable.h"
#include "moegraph/dispatch.h"
#include "moegraph/route.h"
#include "moegraph/tally.h"
#include "ops/operations.h"
#include "tensors.h"

namespace moegraph::python {
namespace {

std::int64_t with_shared(std::int64_t count, const GateOptions& options, std::int64_t most) {
  return within(within(count, most) + std::clamp<std::int64_t>(options.shared_experts, 0, most),
                most);
}

Pad read_pad(Arguments& args) { return args.choice<Pad>("pad", {"first", "mirror", "skip"}); }

Tally read_totals(Arguments& args) {
  const nb::handle totals = args.tuple("totals", args["totals"], kinds.tally.type);
  return {args.tensor("totals.rows", totals[0], Use::kWritten),
          args.tensor("totals.picks", totals[1], Use::kWritten),
          args.tensor("totals.invalid", totals[2], Use::kWritten)};
}

GateOptions read_gate_options(Arguments& args) {
  return {.scoring = args.choice<Scoring>("scoring", {"softmax", "sigmoid", "sqrtsoftplus"}),
          .bias = args.optional_input("bias"),
          .renormalize = args.flag("renormalize"),
          .scale = args.real("scale"),
          .groups = args.integer("groups"),
          .top_groups = args.optional_integer("top_groups"),
          .group_score = args.choice<GroupScore>("group_score", {"max", "top2"}),
          .forced_ids = args.optional_input("forced_ids"),
          .padding = read_padding(args),
          .pad = read_pad(args),
          .shared_experts = args.integer("shared_experts"),
          .shared_weight = args.real("shared_weight"),
          .totals = args["totals"].is_none() ? std::nullopt : std::optional(read_totals(args))};
}

// All that dispatch and combine need of an alignment.
Alignment read_places(Arguments& args) {
  constexpr int kSlots = 5;
  const nb::handle tuple = args.tuple("alignment", args["alignment"], kinds.alignment.type);
  return {.sorted_ids = args.tensor("alignment.sorted_ids", tuple[0], Use::kRead),
          .slots = args.tensor("alignment.slots", tuple[kSlots], Use::kRead)};
}

DType read_index_dtype(Arguments& args, nb::handle ids) {
  constexpr auto kAccepted = "torch.int32, torch.uint32 or torch.int64";
  const nb::handle given = args["index_dtype"];
  if (given.is(to_python(DType::kInt32))) return DType::kInt32;
  if (!given.type().is(to_python(DType::kInt32).type()))
    args.refuse_type("index_dtype", given, kAccepted);
  const auto refuse = [&](std::string_view expected) {
    args.refuse("index_dtype",
                detail::formatted("is {}; expected {}", nb::str(given).c_str(), expected));
  };
  const DType dtype = given.is(to_python(DType::kInt64)) ? DType::kInt64 : DType::kUInt32;
  if (!given.is(to_python(dtype))) refuse(kAccepted);
  if (const nb::object own = nb::getattr(ids, "dtype", given); !own.is(given)) {
    refuse(detail::formatted("{}, that of out.ids", nb::str(own).c_str()));
  }
  return dtype;
}

Gating make_gating(Arguments& args, Result& out, std::int64_t rows, std::int64_t k,
                   const GateOptions& options) {
  const Dims picks{rows, with_shared(k, options, kMaxPicks)};
  return {out.next("out.ids", read_index_dtype(args, out.given()), picks),
          out.next("out.weights", DType::kFloat32, picks),
          out.next("out.status", DType::kUInt8, {rows})};
}

Alignment make_alignment(Result& out, const TensorView& ids, std::int64_t experts,
                         std::int64_t block, bool keep_dropped, bool dropped_first) {
  experts = within(experts, kMaxExperts);
  block = within(block, kMaxBlockSize);
  const Dims picks{size(ids, 0), within(size(ids, 1), kMaxPicks)};
  const auto ints = [&](const char* name, const Dims& shape) {
    return out.next(name, DType::kInt32, shape);
  };
  const TensorView sorted_ids =
      ints("out.sorted_ids", {align_capacity(picks.product(), experts, block, keep_dropped)});
  return {sorted_ids,
          ints("out.block_experts", {detail::ceil_div(size(sorted_ids, 0, 1), block)}),
          ints("out.total", {dropped_first ? 2 : 1}),
          ints("out.counts", {experts}),
          ints("out.offsets", {experts + 1}),
          ints("out.slots", picks),
          ints("out.invalid", {1})};
}

// From torch's allocator, so that a graph being captured gets it from its own pool.
auto make_workspace(Arguments& args, std::int64_t experts) {
  return args.output("workspace", nb::none(), DType::kInt32,
                     {align_workspace_size(within(experts, kMaxExperts))});
}

nb::object call_gate(Arguments& args) {
  const TensorView logits = args.input("logits");
  const std::int64_t k = args.integer("k");
  const GateOptions options = read_gate_options(args);
  Result result(args, kinds.gating, args["out"]);
  const Gating out = make_gating(args, result, size(logits, 0), k, options);
  args.run([&](Stream stream) { gate(logits, k, options, out, stream); });
  return result.finish();
}

nb::object call_align(Arguments& args) {
  const TensorView ids = args.input("ids");
  const std::int64_t experts = args.integer("num_experts");
  const std::int64_t block = args.integer("block_size");
  const AlignOptions options{args.optional_input("expert_map"), args.flag("keep_dropped"),
                             read_padding(args), read_pad(args), args.flag("dropped_first")};
  Result result(args, kinds.alignment, args["out"]);
  const Alignment out =
      make_alignment(result, ids, experts, block, options.keep_dropped, options.dropped_first);
  const auto workspace = make_workspace(args, experts);
  args.run(
      [&](Stream stream) { align(ids, experts, block, options, out, workspace.second, stream); });
  return result.finish();
}

nb::object call_route(Arguments& args) {
  const TensorView logits = args.input("logits");
  const std::int64_t k = args.integer("k");
  const std::int64_t block = args.integer("block_size");
  const RouteOptions options{read_gate_options(args), args.optional_input("expert_map"),
                             args.flag("keep_dropped"), args.flag("dropped_first")};
  const nb::handle out = args["out"];
  if (!out.is_none() && !is_pair(out)) {
    args.refuse_type("out", out, "a pair (Gating, Alignment) or None");
  }
  Result first(args, kinds.gating, out.is_none() ? out : PyTuple_GET_ITEM(out.ptr(), 0));
  Result second(args, kinds.alignment, out.is_none() ? out : PyTuple_GET_ITEM(out.ptr(), 1));
  const std::int64_t experts = with_shared(size(logits, 1), options.gate, kMaxExperts);
  const Gating gating = make_gating(args, first, size(logits, 0), k, options.gate);
  const Alignment alignment = make_alignment(second, gating.ids, experts, block,
                                             options.keep_dropped, options.dropped_first);
  const auto workspace = make_workspace(args, experts);
  args.run([&](Stream stream) {
    route(logits, k, block, options, gating, alignment, workspace.second, stream);
  });
  return nb::make_tuple(first.finish(), second.finish());
}

nb::object call_dispatch(Arguments& args) {
  const TensorView x = args.input("x");
  const Alignment places = read_places(args);
  const auto out =
      args.output("out", args["out"], x.dtype, {size(places.sorted_ids, 0, 1), size(x, 1)});
  args.run([&](Stream stream) { dispatch(x, places, out.second, stream); });
  return out.first;
}

nb::object call_combine(Arguments& args) {
  const TensorView y = args.input("y");
  const Alignment places = read_places(args);
  const TensorView weights = args.input("weights");
  const auto out = args.output("out", args["out"], y.dtype, {size(places.slots, 0), size(y, 1)});
  args.run([&](Stream stream) { combine(y, places, weights, out.second, stream); });
  return out.first;
}

nb::object call_tally(Arguments& args) {
  const Tally totals = read_totals(args);
  const TensorView status = args.input("status");
  const std::optional<TensorView> ids = args.optional_input("ids");
  args.run([&](Stream stream) { tally(totals, status, ids, stream); });
  return nb::none();
}

}  // namespace

void bind_routing(nb::module_& module) {
  bind_operation(module, "gate", call_gate);
  bind_operation(module, "align", call_align);
  bind_operation(module, "route", call_route);
  bind_operation(module, "dispatch", call_dispatch);
  bind_operation(module, "combine", call_combine);
  bind_operation(module, "tally", call_tally);
}

}  // namespace moegraph::python
