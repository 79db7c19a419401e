#pragma once

#include "moegraph/sample.h"

namespace moegraph {

// With a history, a row that has more drafts on its path counts as padded.
inline constexpr std::int64_t kMaxDraftDepth = 1024;

// Row t follows the draft `tokens[t]`, which was proposed after row `parents[t]`. A request's first
// row has the parent -1, and its draft is ignored. Both are int32 or int64 [T], and may hold
// anything.
struct Drafts {
  TensorView tokens;
  TensorView parents;
};

// Speculative decoding with exactly the tokens of plain sampling. Draws from every row as `sample`
// does, and accepts a draft that equals the token drawn from its parent, if the parent is accepted
// and no earlier sibling is. A request's new tokens are those of its rows set in `accepted`, bool
// [T].
//
// Give each row its request's seed, and the position that its token would have. Penalties count the
// drafts on a row's path as output.
void verify(const TensorView& logits, const Drafts& drafts, const SampleOptions& options,
            const Samples& out, const TensorView& accepted, Stream stream);

}  // namespace moegraph
