#pragma once

#include <cstdint>
#include <optional>

#include "moegraph/rows.h"
#include "moegraph/stream.h"

namespace moegraph {

// The mass that top-p is a share of.
enum class TopPOver : std::uint8_t {
  kTopK,      // what top-k kept, as in transformers
  kTopKMinP,  // what top-k and min-p kept, as in vLLM
  kAll,       // every token, as in SGLang
};

// A tensor holds one value a row: any floating dtype for a float, 32 or 64 bits for an integer.
struct Filters {
  ScalarOrTensor<float> temperature = 1.0F;
  ScalarOrTensor<std::int64_t> top_k = std::int64_t{0};
  ScalarOrTensor<float> top_p = 1.0F;
  ScalarOrTensor<float> min_p = 0.0F;
  TopPOver top_p_over = TopPOver::kTopK;
  std::optional<std::int64_t> vocab_size;  // columns from here on are never read
};

struct SampleOptions {
  // Equal pairs of seed and position give equal noise.
  ScalarOrTensor<std::int64_t> seeds = std::int64_t{0};
  ScalarOrTensor<std::int64_t> positions = std::int64_t{0};
  Filters filters;
  Padding padding;
};

struct Samples {
  TensorView tokens;  // int64 [T]
  TensorView status;  // uint8 [T]
};

// Draws a token from each row of `logits`: float32, float16 or bfloat16 [T, V].
void sample(const TensorView& logits, const SampleOptions& options, const Samples& out,
            Stream stream);

// Copies `logits` to `out`, of the same shape and dtype, with -Inf for all that the filters drop.
void filter_logits(const TensorView& logits, const Filters& filters, const TensorView& out,
                   Stream stream);

}  // namespace moegraph
