#include "moegraph/detail/format.h"
#include "moegraph/detail/portable.h"
#include "moegraph/sample.h"
#include "moegraph/verify.h"
#include "ops/operations.h"

namespace moegraph::python {
namespace {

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

}  // namespace

void bind_sampling(nb::module_& module) {
  bind_operation(module, "sample", call_sample);
  bind_operation(module, "verify", call_verify);
  bind_operation(module, "filter_logits", call_filter_logits);
  bind_operation(module, "remember", call_remember);
}

}  // namespace moegraph::python
