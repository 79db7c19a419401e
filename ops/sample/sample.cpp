#include "moegraph/sample.h"

#include <cmath>
#include <limits>

#include "common/checks.h"
#include "common/submit.h"
#include "sample/params.h"

namespace moegraph {
namespace detail {
namespace {

constexpr std::array kIntegerTypes{DType::kInt32, DType::kUInt32, DType::kInt64, DType::kUInt64};
constexpr std::array kTokenType{DType::kInt64};

template <class T>
PerRow<T> check_per_row(const Checker& check, std::string_view name, const ScalarOrTensor<T>& value,
                        Checker::DTypes dtypes, std::int64_t rows) {
  if (const T* scalar = std::get_if<T>(&value)) return {.scalar = *scalar};
  check.input(name, std::get<TensorView>(value), dtypes, {{"T", rows}});
  return {.tensor = AnyStrided(std::get<TensorView>(value))};
}

PerRow<float> check_up_to(const Checker& check, std::string_view name,
                          const ScalarOrTensor<float>& value, float high, std::int64_t rows) {
  const PerRow<float> checked = check_per_row(check, name, value, kRealTypes, rows);
  if (std::isnan(checked.scalar) || checked.scalar < 0.0F || checked.scalar > high) {
    check.fail("{} is {}; expected a number from 0 to {}", name, checked.scalar, high);
  }
  return checked;
}

PerRow<float> check_penalty(const Checker& check, std::string_view name,
                            const ScalarOrTensor<float>& value, float off, bool has_history,
                            std::int64_t rows) {
  const PerRow<float> checked = check_per_row(check, name, value, kRealTypes, rows);
  const float* scalar = std::get_if<float>(&value);
  const bool divides = off != 0.0F;
  if (scalar != nullptr && (!std::isfinite(*scalar) || (divides && *scalar <= 0.0F))) {
    check.fail("{} is {}; expected a finite number{}", name, *scalar, divides ? " above 0" : "");
  }
  if (!has_history && (scalar == nullptr || *scalar != off)) {
    check.fail("{} is set, but there is no history; expected one, or {}={}", name, name, off);
  }
  return checked;
}

BiasView check_bias(const Checker& check, const LogitBias& bias, std::int64_t rows) {
  check.input("logit_bias.ids", bias.ids, kSignedIdTypes, {{"T", rows}, {"m"}});
  const std::int64_t width = bias.ids.shape[1];
  check.in_range("m, the width of logit_bias,", width, 0, kMaxBiases);
  check.input("logit_bias.values", bias.values, kRealTypes, {{"T", rows}, {"m", width}});
  return {AnyStrided(bias.ids), AnyStrided(bias.values), static_cast<int>(width)};
}

void check_adjustments(const Checker& check, const Filters& filters, SampleParams& p) {
  if (filters.logit_bias) p.bias = check_bias(check, *filters.logit_bias, p.rows);
  p.has_edits = p.bias.width > 0;
  if (filters.allowed) {
    check.input("allowed", *filters.allowed, kInt32Type,
                {{"T", p.rows}, {"ceil(V/32)", ceil_div(p.vocabulary, kTokensPerWord), true}});
    p.allowed = Strided<const std::uint32_t>(*filters.allowed);
  }
  const auto& [history, requests, repetition, frequency, presence] = filters.penalties;
  if (history) {
    p.history = check_history(check, *history, requests, p.rows, p.vocabulary);
  } else if (requests) {
    check.fail("requests is set, but there is no history; expected both or neither");
  }
  const bool known = history.has_value();
  p.repetition_penalty =
      check_penalty(check, "repetition_penalty", repetition, 1.0F, known, p.rows);
  p.frequency_penalty = check_penalty(check, "frequency_penalty", frequency, 0.0F, known, p.rows);
  p.presence_penalty = check_penalty(check, "presence_penalty", presence, 0.0F, known, p.rows);
}

SampleParams check_filters(const Checker& check, const TensorView& logits, const Filters& filters) {
  check.input("logits", logits, kActivationTypes, {{"T"}, {"V"}});
  const std::int64_t rows = logits.shape[0];
  const std::int64_t columns = logits.shape[1];
  check.in_range("T, the number of rows in logits,", rows, 0, std::numeric_limits<int>::max());
  if (filters.vocab_size) {
    check.in_range("vocab_size", *filters.vocab_size, 1, std::min(columns, kMaxVocabulary));
  } else {
    check.in_range("V, the vocabulary of logits,", columns, 1, kMaxVocabulary);
  }
  SampleParams params{
      .vocabulary = static_cast<int>(filters.vocab_size.value_or(columns)),
      .top_p_over = filters.top_p_over,
      .rows = rows,
      .logits = AnyStrided(logits),
      .temperature = check_up_to(check, "temperature", filters.temperature, kInfinity, rows),
      .top_p = check_up_to(check, "top_p", filters.top_p, 1.0F, rows),
      .min_p = check_up_to(check, "min_p", filters.min_p, 1.0F, rows),
      .top_k = check_per_row(check, "top_k", filters.top_k, kIntegerTypes, rows),
      .columns = columns,
  };
  check_adjustments(check, filters, params);
  return params;
}

void check_top(const Checker& check, const TopLogprobs& top, SampleParams& p) {
  if (!p.is_scored) {
    check.fail("top_logprobs is set, but logprobs is not; expected 'raw' or 'processed' there");
  }
  check.output("top_ids", top.ids, kTokenType, {{"T", p.rows}, {"n"}});
  const std::int64_t count = top.ids.shape[1];
  check.in_range("n, the width of top_ids,", count, 0, kMaxTopLogprobs);
  check.output("top_logprobs", top.logprobs, kFloat32Type, {{"T", p.rows}, {"n", count}});
  p.top_count = static_cast<int>(count);
  p.top_ids = Strided<std::int64_t>(top.ids);
  p.top_logprobs = Strided<float>(top.logprobs);
}

}  // namespace

SampleParams check_sample(const Checker& check, const TensorView& logits,
                          const SampleOptions& options, const Samples& out) {
  SampleParams p = check_filters(check, logits, options.filters);
  p.seeds = check_per_row(check, "seeds", options.seeds, kIntegerTypes, p.rows);
  p.positions = check_per_row(check, "positions", options.positions, kIntegerTypes, p.rows);
  p.mask = check_padding(check, options.padding, p.rows);
  check.output("tokens", out.tokens, kTokenType, {{"T", p.rows}});
  check.output("status", out.status, kStatusType, {{"T", p.rows}});
  p.tokens = Strided<std::int64_t>(out.tokens);
  p.status = Strided<Status>(out.status);
  if (out.logprobs) {
    check.output("logprobs", *out.logprobs, kFloat32Type, {{"T", p.rows}});
    p.logprobs = Strided<float>(*out.logprobs);
    p.logprobs_of = options.logprobs_of;
    p.is_scored = true;
    p.needs_last = options.logprobs_of == LogprobsOf::kProcessed;
  }
  if (out.top) check_top(check, *out.top, p);
  if (out.kept) {
    check.output("kept", *out.kept, kInt32Type,
                 {{"T", p.rows}, {"ceil(V/32)", ceil_div(p.vocabulary, kTokensPerWord)}});
    p.kept = Strided<std::uint32_t>(*out.kept);
    p.writes_kept = p.needs_last = true;
  }
  return p;
}

}  // namespace detail

void sample(const TensorView& logits, const SampleOptions& options, const Samples& out,
            Stream stream) {
  const detail::Checker check("sample", stream.device());
  const detail::SampleParams params = detail::check_sample(check, logits, options, out);
  if (params.rows > 0) detail::submit(params, stream);
}

void filter_logits(const TensorView& logits, const Filters& filters, const TensorView& out,
                   Stream stream) {
  const detail::Checker check("filter_logits", stream.device());
  detail::SampleParams params = detail::check_filters(check, logits, filters);
  check.output("out", out, std::array{logits.dtype}, {{"T", params.rows}, {"V", params.columns}});
  params.filtered = detail::AnyStrided(out);
  params.filters_only = params.needs_last = true;
  if (params.rows > 0) detail::submit(params, stream);
}

}  // namespace moegraph
