#pragma once

#include <cstdint>
#include <optional>

#include "moegraph/history.h"
#include "moegraph/rows.h"
#include "moegraph/stream.h"

namespace moegraph {

inline constexpr std::int64_t kMaxBiases = 2048;  // of one row
inline constexpr std::int64_t kMaxTopLogprobs = 32;

// The mass that top-p is a share of.
enum class TopPOver : std::uint8_t {
  kTopK,      // what top-k kept, as in transformers
  kTopKMinP,  // what top-k and min-p kept, as in vLLM
  kAll,       // every token, as in SGLang
};

// Applied in this order, before the temperature. Any that is not off needs a history.
struct Penalties {
  std::optional<History> history;
  std::optional<TensorView> requests;  // as in RememberOptions
  ScalarOrTensor<float> repetition =
      1.0F;  // divides a seen token's logit, or multiplies if negative
  ScalarOrTensor<float> frequency = 0.0F;  // subtracted for each time that a token was output
  ScalarOrTensor<float> presence = 0.0F;   // subtracted once if it was
};

// Added before the penalties. An id outside the vocabulary is an unused entry, a repeated one gets
// each of its values, and -Inf bans a token.
struct LogitBias {
  TensorView ids;     // int32 or int64 [T, m]
  TensorView values;  // any floating dtype [T, m]
};

// A tensor holds one value a row: any floating dtype for a float, 32 or 64 bits for an integer.
struct Filters {
  ScalarOrTensor<float> temperature = 1.0F;
  ScalarOrTensor<std::int64_t> top_k = std::int64_t{0};
  ScalarOrTensor<float> top_p = 1.0F;
  ScalarOrTensor<float> min_p = 0.0F;
  TopPOver top_p_over = TopPOver::kTopK;
  std::optional<std::int64_t> vocab_size;  // columns from here on are never read
  std::optional<TensorView> allowed;       // int32 [T, ceil(V / 32)]; a clear bit bans its token
  Penalties penalties;
  std::optional<LogitBias> logit_bias;
};

// The distribution that a drawn token's log-probability is taken in.
enum class LogprobsOf : std::uint8_t {
  kRaw,        // the softmax of the logits as given
  kProcessed,  // the one drawn from: after mask, bias, penalties, temperature and filters
};

struct SampleOptions {
  // Equal pairs of seed and position give equal noise.
  ScalarOrTensor<std::int64_t> seeds = std::int64_t{0};
  ScalarOrTensor<std::int64_t> positions = std::int64_t{0};
  Filters filters;
  Padding padding;
  LogprobsOf logprobs_of = LogprobsOf::kRaw;
};

// The n best tokens of a distribution, best first. A place that none fills holds 0 and -Inf.
struct TopLogprobs {
  TensorView ids;       // int64 [T, n]
  TensorView logprobs;  // float32 [T, n]
};

// What is optional is computed only if present.
struct Samples {
  TensorView tokens;                   // int64 [T]
  TensorView status;                   // uint8 [T]
  std::optional<TensorView> logprobs;  // float32 [T]
  std::optional<TopLogprobs> top;      // of the same distribution; needs `logprobs`
  std::optional<TensorView> kept;      // int32 [T, ceil(V / 32)]: what was drawn from, as `allowed`
};

// Draws a token from each row of `logits`: float32, float16 or bfloat16 [T, V].
void sample(const TensorView& logits, const SampleOptions& options, const Samples& out,
            Stream stream);

// Copies `logits` to `out`, of the same shape and dtype, with bias and penalties applied and -Inf
// for all that the mask and the filters drop.
void filter_logits(const TensorView& logits, const Filters& filters, const TensorView& out,
                   Stream stream);

}  // namespace moegraph
