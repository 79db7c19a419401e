// One binding for each operation. The names are those of the functions in moegraph/ops/.

#include <algorithm>

#include "bindings.h"
#include "moegraph/detail/format.h"
#include "moegraph/detail/portable.h"
#include "moegraph/detail/projections.h"
#include "moegraph/dispatch.h"
#include "moegraph/experts.h"
#include "moegraph/route.h"
#include "moegraph/sample.h"
#include "moegraph/tally.h"
#include "moegraph/verify.h"
#include "ops/arguments.h"
#include "tensors.h"

namespace moegraph::python {
namespace {

using Use = Arguments::Use;

// The classes of results.py, kept for the life of the process.
struct Kind {
  nb::handle type;
  Py_ssize_t fields;
};
struct Kinds {
  Kind gating, alignment, history, tally, projection, mixture;
  Kind samples, scored_samples, detailed_samples, verified, detailed_verified;
} kinds;

// A result tuple, filled field by field from `out=` or with new tensors.
class Result {
 public:
  Result(Arguments& args, const Kind& kind, nb::handle out)
      : args_(args), out_(out.is_none() ? out : args.tuple("out", out, kind.type)) {
    // As tuple.__new__ does it. The named tuple's own constructor is Python, and slow.
    auto* type = reinterpret_cast<PyTypeObject*>(kind.type.ptr());
    fields_ = nb::steal(type->tp_alloc(type, kind.fields));
    if (!fields_) nb::raise_python_error();
  }

  nb::object given() const { return out_.is_none() ? nb::none() : nb::object(out_[filled_]); }

  TensorView next(const char* name, DType dtype, const Dims& shape) {
    auto [tensor, view] = args_.output(name, given(), dtype, shape);
    PyTuple_SET_ITEM(fields_.ptr(), filled_++, tensor.release().ptr());
    return view;
  }

  // As `next` for a field that was asked for. Any other is None.
  std::optional<TensorView> next_if(bool asked, const char* name, DType dtype, const Dims& shape) {
    if (asked) return next(name, dtype, shape);
    if (!given().is_none()) args_.refuse(name, "is given, but not asked for; expected None");
    PyTuple_SET_ITEM(fields_.ptr(), filled_++, nb::none().release().ptr());
    return std::nullopt;
  }

  // Once every field is filled.
  nb::object finish() const { return fields_; }

 private:
  Arguments& args_;
  nb::handle out_;
  nb::object fields_;
  Py_ssize_t filled_ = 0;
};

// Outputs are made before the operation checks its arguments. So sizes are kept within the limits,
// and a bad argument is refused by its name, not by torch's allocator.
std::int64_t size(const TensorView& tensor, int axis, int rank = 2) {
  return tensor.rank() == rank ? tensor.shape[axis] : 0;
}
std::int64_t within(std::int64_t value, std::int64_t most) {
  return std::clamp<std::int64_t>(value, 1, most);
}
std::int64_t with_shared(std::int64_t count, const GateOptions& options, std::int64_t most) {
  return within(within(count, most) + std::clamp<std::int64_t>(options.shared_experts, 0, most),
                most);
}

bool is_pair(nb::handle value) { return nb::isinstance<nb::tuple>(value) && nb::len(value) == 2; }

Padding read_padding(Arguments& args) {
  Padding padding{.is_padding = args.optional_input("is_padding")};
  if (!args["num_valid"].is_none()) padding.num_valid = args.integer_or_tensor("num_valid");
  return padding;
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

History read_history(Arguments& args, Use use) {
  const nb::handle history = args.tuple("history", args["history"], kinds.history.type);
  return {args.tensor("history.seen", history[0], use),
          args.tensor("history.counts", history[1], use)};
}

LogitBias read_bias(Arguments& args) {
  const nb::handle bias = args["logit_bias"];
  if (!is_pair(bias)) args.refuse_type("logit_bias", bias, "a pair (ids, values) or None");
  return {args.tensor("logit_bias.ids", PyTuple_GET_ITEM(bias.ptr(), 0), Use::kRead),
          args.tensor("logit_bias.values", PyTuple_GET_ITEM(bias.ptr(), 1), Use::kRead)};
}

Filters read_filters(Arguments& args) {
  Filters filters{
      .temperature = args.real_or_tensor("temperature"),
      .top_k = args.integer_or_tensor("top_k"),
      .top_p = args.real_or_tensor("top_p"),
      .min_p = args.real_or_tensor("min_p"),
      .top_p_over = args.choice<TopPOver>("top_p_over", {"top_k", "top_k_min_p", "all"}),
      .vocab_size = args.optional_integer("vocab_size"),
      .allowed = args.optional_input("allowed"),
      .penalties = {.requests = args.optional_input("requests"),
                    .repetition = args.real_or_tensor("repetition_penalty"),
                    .frequency = args.real_or_tensor("frequency_penalty"),
                    .presence = args.real_or_tensor("presence_penalty")}};
  if (!args["history"].is_none()) filters.penalties.history = read_history(args, Use::kRead);
  if (!args["logit_bias"].is_none()) filters.logit_bias = read_bias(args);
  return filters;
}

// All that dispatch and combine need of an alignment.
Alignment read_places(Arguments& args) {
  constexpr int kSlots = 5;
  const nb::handle tuple = args.tuple("alignment", args["alignment"], kinds.alignment.type);
  return {.sorted_ids = args.tensor("alignment.sorted_ids", tuple[0], Use::kRead),
          .slots = args.tensor("alignment.slots", tuple[kSlots], Use::kRead)};
}

// The names are those of the argument and of its three fields.
Projection read_projection(Arguments& args, const std::array<const char*, 4>& names) {
  const nb::handle tuple = args.tuple(names[0], args[names[0]], kinds.projection.type);
  const auto optional = [&](int field) -> std::optional<TensorView> {
    if (tuple[field].is_none()) return std::nullopt;
    return args.tensor(names[field + 1], tuple[field], Use::kRead);
  };
  return {args.tensor(names[1], tuple[0], Use::kRead), optional(1), optional(2)};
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

// What a draw is asked for besides its tokens.
struct Details {
  bool logprobs;
  std::int64_t top;
  bool kept;
};

Details read_details(Arguments& args) {
  const Details details{!args["logprobs"].is_none(), args.integer("top_logprobs"),
                        args.flag("kept")};
  if (details.top < 0 || details.top > kMaxTopLogprobs) {
    args.refuse("top_logprobs",
                detail::formatted("is {}; expected 0 to {}", details.top, kMaxTopLogprobs));
  }
  return details;
}

SampleOptions read_sample_options(Arguments& args) {
  if (args["positions"].is_none()) {
    args.refuse("positions",
                "is None; with seeds, expected the step's number as an int or a tensor, or every "
                "step would draw the same noise");
  }
  SampleOptions options{args.integer_or_tensor("seeds"), args.integer_or_tensor("positions"),
                        read_filters(args), read_padding(args)};
  if (!args["logprobs"].is_none())
    options.logprobs_of = args.choice<LogprobsOf>("logprobs", {"raw", "processed"});
  return options;
}

Samples make_samples(Result& out, std::int64_t rows) {
  return {out.next("out.tokens", DType::kInt64, {rows}),
          out.next("out.status", DType::kUInt8, {rows})};
}

// The last four fields of a detailed result.
void make_details(Arguments& args, Result& out, const Details& asked, const TensorView& logits,
                  const Filters& filters, Samples& samples) {
  const std::int64_t rows = size(logits, 0);
  samples.logprobs = out.next_if(asked.logprobs, "out.logprobs", DType::kFloat32, {rows});
  const Dims places{rows, asked.top};
  const auto ids = out.next_if(asked.top > 0, "out.top_ids", DType::kInt64, places);
  const auto logprobs = out.next_if(asked.top > 0, "out.top_logprobs", DType::kFloat32, places);
  if (ids && logprobs) samples.top = {*ids, *logprobs};
  if (ids && ids->rank() == 2 && ids->shape[1] != asked.top) {
    args.refuse("out.top_ids", detail::formatted("has {} columns; expected top_logprobs={}",
                                                 ids->shape[1], asked.top));
  }
  const std::int64_t tokens = within(filters.vocab_size.value_or(size(logits, 1)), kMaxVocabulary);
  samples.kept = out.next_if(asked.kept, "out.kept", DType::kInt32,
                             {rows, detail::ceil_div<std::int64_t>(tokens, 32)});
}

nb::object call_sample(Arguments& args) {
  const TensorView logits = args.input("logits");
  const SampleOptions options = read_sample_options(args);
  const Details asked = read_details(args);
  const bool is_detailed = asked.top > 0 || asked.kept;
  const Kind& plain = asked.logprobs ? kinds.scored_samples : kinds.samples;
  Result result(args, is_detailed ? kinds.detailed_samples : plain, args["out"]);
  Samples out = make_samples(result, size(logits, 0));
  if (is_detailed) {
    make_details(args, result, asked, logits, options.filters, out);
  } else if (asked.logprobs) {
    out.logprobs = result.next("out.logprobs", DType::kFloat32, {size(logits, 0)});
  }
  args.run([&](Stream stream) { sample(logits, options, out, stream); });
  return result.finish();
}

nb::object call_verify(Arguments& args) {
  const TensorView logits = args.input("logits");
  const Drafts drafts{args.input("drafts"), args.input("parents")};
  const SampleOptions options = read_sample_options(args);
  const Details asked = read_details(args);
  const bool is_detailed = asked.logprobs || asked.top > 0 || asked.kept;
  Result result(args, is_detailed ? kinds.detailed_verified : kinds.verified, args["out"]);
  Samples out = make_samples(result, size(logits, 0));
  const TensorView accepted = result.next("out.accepted", DType::kBool, {size(logits, 0)});
  if (is_detailed) make_details(args, result, asked, logits, options.filters, out);
  args.run([&](Stream stream) { verify(logits, drafts, options, out, accepted, stream); });
  return result.finish();
}

nb::object call_filter_logits(Arguments& args) {
  const TensorView logits = args.input("logits");
  const Filters filters = read_filters(args);
  const auto out =
      args.output("out", args["out"], logits.dtype, {size(logits, 0), size(logits, 1)});
  args.run([&](Stream stream) { filter_logits(logits, filters, out.second, stream); });
  return out.first;
}

nb::object call_remember(Arguments& args) {
  const History history = read_history(args, Use::kWritten);
  const TensorView tokens = args.input("tokens");
  const RememberOptions options{args.optional_input("requests"), args.flag("prompt"),
                                read_padding(args)};
  args.run([&](Stream stream) { remember(history, tokens, options, stream); });
  return nb::none();
}

nb::object call_tally(Arguments& args) {
  const Tally totals = read_totals(args);
  const TensorView status = args.input("status");
  const std::optional<TensorView> ids = args.optional_input("ids");
  args.run([&](Stream stream) { tally(totals, status, ids, stream); });
  return nb::none();
}

// A call's arguments by name, or None if it does not fit the signature. `defaults` holds each
// parameter in order, with Ellipsis for a required one. In Python, this would be a fifth of a
// small call's time.
nb::object by_name(const nb::dict& defaults, std::size_t positional, const nb::tuple& args,
                   const nb::dict& kwargs) {
  const auto named = nb::steal<nb::dict>(PyDict_Copy(defaults.ptr()));
  if (args.size() > positional) return nb::none();
  for (const auto [name, value] : kwargs) named[name] = value;  // `update` would resize it first
  auto parameter = defaults.begin();
  for (std::size_t at = 0; at < positional; ++at, ++parameter) {
    const auto [name, default_value] = *parameter;
    const bool is_named = kwargs.size() > 0 && kwargs.contains(name);
    if (at < args.size() ? is_named : !is_named && default_value.is(Py_Ellipsis)) return nb::none();
    if (at < args.size()) named[name] = args[at];
  }
  return named.size() == defaults.size() ? nb::object(named) : nb::none();
}

}  // namespace

void bind_operations(nb::module_& module) {
  import_argument_types();
  const nb::module_ results = nb::module_::import_("moegraph.results");
  const auto kind = [&](const char* name) {
    const nb::handle type = nb::object(results.attr(name)).release();
    return Kind{type, static_cast<Py_ssize_t>(nb::len(nb::getattr(type, "_fields")))};
  };
  kinds = {kind("Gating"),   kind("Alignment"),       kind("History"),
           kind("Tally"),    kind("Projection"),      kind("Mixture"),
           kind("Samples"),  kind("ScoredSamples"),   kind("DetailedSamples"),
           kind("Verified"), kind("DetailedVerified")};

  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_PICKS") = kMaxPicks;
  module.attr("MAX_EXPERT_PAIRS") = kMaxExpertPairs;
  module.attr("MAX_FEATURES") = kMaxFeatures;
  module.attr("MAX_BLOCK_SIZE") = kMaxBlockSize;
  module.attr("MAX_VOCABULARY") = kMaxVocabulary;
  module.attr("MAX_BIASES") = kMaxBiases;
  module.attr("MAX_TOP_LOGPROBS") = kMaxTopLogprobs;
  nb::enum_<Mode>(module, "Mode")
      .value("EAGER", Mode::kEager)
      .value("CHECK", Mode::kCheck)
      .value("OPERATOR", Mode::kOperator)
      .value("RECORD", Mode::kRecord);

  module.def("by_name", &by_name);
  const auto bind = [&](const char* name, nb::object (*call)(Arguments&)) {
    module.def(name, [=](const nb::dict& named, Mode mode) {
      Arguments args(name, named, mode);
      const nb::object result = call(args);
      if (mode == Mode::kRecord) return args.recording();
      return args.will_run() ? result : nb::not_implemented();
    });
  };
  bind("gate", call_gate);
  bind("align", call_align);
  bind("route", call_route);
  bind("dispatch", call_dispatch);
  bind("combine", call_combine);
  bind("experts", call_experts);
  bind("linear", call_linear);
  bind("dequantize_into", call_dequantize_into);
  bind("sample", call_sample);
  bind("verify", call_verify);
  bind("filter_logits", call_filter_logits);
  bind("remember", call_remember);
  bind("tally", call_tally);
}

}  // namespace moegraph::python
