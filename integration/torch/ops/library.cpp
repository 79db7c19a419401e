// torch.ops.moegraph.*. Every operator writes into outputs that the caller allocated.

#include <fmt/ranges.h>
#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "moegraph/detail/format.h"
#include "moegraph/dispatch.h"
#include "moegraph/history.h"
#include "moegraph/route.h"
#include "moegraph/sample.h"
#include "moegraph/tally.h"
#include "ops/arguments.h"
#include "ops/options.h"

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
  const AlignOptions options = read_align_options(args);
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
  const RouteOptions options = read_route_options(args);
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
                              read_filters(args), read_padding(args), read_logprobs_of(args)};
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
  const RememberOptions options = read_remember_options(args);
  remember(history, tokens, options, args.finish());
}

void run_tally(StableIValue* stack, std::uint64_t count, std::uint64_t /*results*/) {
  OpArguments args("tally", {stack, count});
  const Tally totals{args.output("totals.rows"), args.output("totals.picks"),
                     args.output("totals.invalid")};
  const TensorView status = args.input("status");
  const std::optional<TensorView> ids = args.optional_input("ids");
  tally(totals, status, ids, args.finish());
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("gate", run_gate)
      .impl("align", run_align)
      .impl("route", run_route)
      .impl("dispatch", run_dispatch)
      .impl("combine", run_combine)
      .impl("sample", run_sample)
      .impl("filter_logits", run_filter_logits)
      .impl("remember", run_remember)
      .impl("tally", run_tally);
}

}  // namespace

STABLE_TORCH_LIBRARY(moegraph, library) {
  const auto define = [&](std::string_view name, std::initializer_list<const char*> runs) {
    library.def(detail::formatted("{}({}) -> ()", name, fmt::join(runs, ", ")).c_str());
  };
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
          kFilters, kPenalties, kPadding, kLogprobsOf});
  define("filter_logits", {"Tensor logits, Tensor(a!) out", kFilters, kPenalties});
  define("remember",
         {"Tensor(a!) seen, Tensor(b!) counts, Tensor tokens", kRememberOptions, kPadding});
  define("tally",
         {"Tensor(a!) rows, Tensor(b!) picks, Tensor(c!) invalid, Tensor status, Tensor? ids"});
}

STABLE_TORCH_LIBRARY_IMPL(moegraph, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(moegraph, CUDA, library) { implement(library); }

}  // namespace moegraph::python
