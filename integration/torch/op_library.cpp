// torch.ops.moegraph.*. Every operator writes into outputs that the caller allocated.
//
// Operators share runs of arguments. Each run's part of the schema stands beside the function
// that reads it, since the two must keep the same order.

#include <fmt/ranges.h>
#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "moegraph/detail/format.h"
#include "moegraph/dispatch.h"
#include "moegraph/history.h"
#include "moegraph/route.h"
#include "moegraph/sample.h"
#include "op_arguments.h"

namespace moegraph::python {
namespace {

constexpr auto kGating = "Tensor(a!) ids, Tensor(b!) weights, Tensor(c!) status";
Gating read_gating(OpArguments& args) {
  return {args.output("out.ids"), args.output("out.weights"), args.output("out.status")};
}

constexpr auto kAlignment =
    "Tensor(d!) sorted_ids, Tensor(e!) block_experts, Tensor(f!) total, Tensor(g!) counts, "
    "Tensor(h!) offsets, Tensor(i!) slots, Tensor(j!) invalid";
Alignment read_alignment(OpArguments& args) {
  return {args.output("out.sorted_ids"), args.output("out.block_experts"), args.output("out.total"),
          args.output("out.counts"),     args.output("out.offsets"),       args.output("out.slots"),
          args.output("out.invalid")};
}

constexpr auto kPadding =
    "SymInt num_valid=9223372036854775807, Tensor? num_valid_tensor=None, Tensor? is_padding=None";
Padding read_padding(OpArguments& args) {
  return {args.integer_or_tensor("num_valid"), args.optional_input("is_padding")};
}

constexpr auto kPad = "str pad='first'";
Pad read_pad(OpArguments& args) { return args.choice<Pad>("pad", {"first", "mirror", "skip"}); }

// Followed by kPadding and kPad.
constexpr auto kGateOptions =
    "str scoring='softmax', Tensor? bias=None, bool renormalize=True, float scale=1.0, "
    "int groups=1, int? top_groups=None, str group_score='top2', Tensor? forced_ids=None";
GateOptions read_gate_options(OpArguments& args) {
  return {.scoring = args.choice<Scoring>("scoring", {"softmax", "sigmoid", "sqrtsoftplus"}),
          .bias = args.optional_input("bias"),
          .renormalize = args.next<bool>(),
          .scale = static_cast<float>(args.next<double>()),
          .groups = args.next<std::int64_t>(),
          .top_groups = args.next<std::optional<std::int64_t>>(),
          .group_score = args.choice<GroupScore>("group_score", {"max", "top2"}),
          .forced_ids = args.optional_input("forced_ids"),
          .padding = read_padding(args),
          .pad = read_pad(args)};
}

constexpr auto kPenalties =
    "Tensor? seen=None, Tensor? counts=None, Tensor? requests=None, "
    "float repetition_penalty=1.0, Tensor? repetition_penalty_tensor=None, "
    "float frequency_penalty=0.0, Tensor? frequency_penalty_tensor=None, "
    "float presence_penalty=0.0, Tensor? presence_penalty_tensor=None";
Penalties read_penalties(OpArguments& args) {
  const auto seen = args.optional_input("history.seen");
  const auto counts = args.optional_input("history.counts");
  std::optional<History> history;
  // Half a history is for the operation to refuse.
  if (seen || counts) history = {seen.value_or(TensorView{}), counts.value_or(TensorView{})};
  return {history, args.optional_input("requests"), args.real_or_tensor("repetition_penalty"),
          args.real_or_tensor("frequency_penalty"), args.real_or_tensor("presence_penalty")};
}

// Followed by kPenalties.
constexpr auto kFilters =
    "float temperature=1.0, Tensor? temperature_tensor=None, "
    "SymInt top_k=0, Tensor? top_k_tensor=None, float top_p=1.0, Tensor? top_p_tensor=None, "
    "float min_p=0.0, Tensor? min_p_tensor=None, str top_p_over='top_k', int? vocab_size=None, "
    "Tensor? allowed=None";
Filters read_filters(OpArguments& args) {
  return {.temperature = args.real_or_tensor("temperature"),
          .top_k = args.integer_or_tensor("top_k"),
          .top_p = args.real_or_tensor("top_p"),
          .min_p = args.real_or_tensor("min_p"),
          .top_p_over = args.choice<TopPOver>("top_p_over", {"top_k", "top_k_min_p", "all"}),
          .vocab_size = args.next<std::optional<std::int64_t>>(),
          .allowed = args.optional_input("allowed"),
          .penalties = read_penalties(args)};
}

// All that dispatch and combine need of an alignment.
constexpr auto kPlaces = "Tensor sorted_ids, Tensor slots";
Alignment read_places(OpArguments& args) {
  return {.sorted_ids = args.input("alignment.sorted_ids"), .slots = args.input("alignment.slots")};
}

// A count past the limits is for the operation to refuse.
TensorView align_workspace(OpArguments& args, std::int64_t num_experts) {
  return args.workspace(
      align_workspace_size(std::clamp<std::int64_t>(num_experts, 1, kMaxExperts)));
}

void run_gate(StableIValue* stack, std::uint64_t count, std::uint64_t /*results*/) {
  OpArguments args("gate", {stack, count});
  const TensorView logits = args.input("logits");
  const auto k = args.next<std::int64_t>();
  const Gating out = read_gating(args);
  const GateOptions options = read_gate_options(args);
  gate(logits, k, options, out, args.finish());
}

void run_align(StableIValue* stack, std::uint64_t count, std::uint64_t /*results*/) {
  OpArguments args("align", {stack, count});
  const TensorView ids = args.input("ids");
  const auto num_experts = args.next<std::int64_t>();
  const auto block_size = args.next<std::int64_t>();
  const Alignment out = read_alignment(args);
  const AlignOptions options{args.optional_input("expert_map"), args.next<bool>(),
                             read_padding(args), read_pad(args)};
  const Stream stream = args.finish();
  align(ids, num_experts, block_size, options, out, align_workspace(args, num_experts), stream);
}

void run_route(StableIValue* stack, std::uint64_t count, std::uint64_t /*results*/) {
  OpArguments args("route", {stack, count});
  const TensorView logits = args.input("logits");
  const auto k = args.next<std::int64_t>();
  const auto block_size = args.next<std::int64_t>();
  const Gating gating = read_gating(args);
  const Alignment alignment = read_alignment(args);
  const RouteOptions options{read_gate_options(args), args.optional_input("expert_map"),
                             args.next<bool>()};
  const Stream stream = args.finish();
  const TensorView workspace = align_workspace(args, logits.rank() == 2 ? logits.shape[1] : 0);
  route(logits, k, block_size, options, gating, alignment, workspace, stream);
}

void run_dispatch(StableIValue* stack, std::uint64_t count, std::uint64_t /*results*/) {
  OpArguments args("dispatch", {stack, count});
  const TensorView x = args.input("x");
  const Alignment alignment = read_places(args);
  const TensorView out = args.output("out");
  dispatch(x, alignment, out, args.finish());
}

void run_combine(StableIValue* stack, std::uint64_t count, std::uint64_t /*results*/) {
  OpArguments args("combine", {stack, count});
  const TensorView y = args.input("y");
  const Alignment alignment = read_places(args);
  const TensorView weights = args.input("weights");
  const TensorView out = args.output("out");
  combine(y, alignment, weights, out, args.finish());
}

void run_sample(StableIValue* stack, std::uint64_t count, std::uint64_t /*results*/) {
  OpArguments args("sample", {stack, count});
  const TensorView logits = args.input("logits");
  const Samples out{args.output("out.tokens"), args.output("out.status"),
                    args.optional_output("out.logprobs")};
  const SampleOptions options{args.integer_or_tensor("seeds"), args.integer_or_tensor("positions"),
                              read_filters(args), read_padding(args),
                              args.choice<LogprobsOf>("logprobs", {"raw", "processed"})};
  sample(logits, options, out, args.finish());
}

void run_filter_logits(StableIValue* stack, std::uint64_t count, std::uint64_t /*results*/) {
  OpArguments args("filter_logits", {stack, count});
  const TensorView logits = args.input("logits");
  const TensorView out = args.output("out");
  const Filters filters = read_filters(args);
  filter_logits(logits, filters, out, args.finish());
}

void run_remember(StableIValue* stack, std::uint64_t count, std::uint64_t /*results*/) {
  OpArguments args("remember", {stack, count});
  const History history{args.output("history.seen"), args.output("history.counts")};
  const TensorView tokens = args.input("tokens");
  const RememberOptions options{args.optional_input("requests"), args.next<bool>(),
                                read_padding(args)};
  remember(history, tokens, options, args.finish());
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("gate", run_gate)
      .impl("align", run_align)
      .impl("route", run_route)
      .impl("dispatch", run_dispatch)
      .impl("combine", run_combine)
      .impl("sample", run_sample)
      .impl("filter_logits", run_filter_logits)
      .impl("remember", run_remember);
}

}  // namespace

STABLE_TORCH_LIBRARY(moegraph, library) {
  const auto define = [&](std::string_view name, std::initializer_list<const char*> runs) {
    library.def(detail::formatted("{}({}) -> ()", name, fmt::join(runs, ", ")).c_str());
  };
  constexpr auto kMapping = "Tensor? expert_map=None, bool keep_dropped=False";
  define("gate", {"Tensor logits, int k", kGating, kGateOptions, kPadding, kPad});
  define("align",
         {"Tensor ids, int num_experts, int block_size", kAlignment, kMapping, kPadding, kPad});
  define("route", {"Tensor logits, int k, int block_size", kGating, kAlignment, kGateOptions,
                   kPadding, kPad, kMapping});
  define("dispatch", {"Tensor x", kPlaces, "Tensor(a!) out"});
  define("combine", {"Tensor y", kPlaces, "Tensor weights, Tensor(a!) out"});
  define("sample",
         {"Tensor logits, Tensor(a!) tokens, Tensor(b!) status, Tensor(c!)? logprobs",
          "SymInt seeds, Tensor? seeds_tensor, SymInt positions, Tensor? positions_tensor",
          kFilters, kPenalties, kPadding, "str logprobs_of='raw'"});
  define("filter_logits", {"Tensor logits, Tensor(a!) out", kFilters, kPenalties});
  define("remember", {"Tensor(a!) seen, Tensor(b!) counts, Tensor tokens",
                      "Tensor? requests=None, bool prompt=False", kPadding});
}

STABLE_TORCH_LIBRARY_IMPL(moegraph, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(moegraph, CUDA, library) { implement(library); }

}  // namespace moegraph::python
