#pragma once

#include <optional>

#include "moegraph/rows.h"
#include "moegraph/stream.h"

namespace moegraph {

// The tokens that each of S requests has seen, kept on the device for the sampler's penalties.
// Zeros are an empty history, so a request starts by zeroing its row of both.
struct History {
  // int32 [S, ceil(V / 32)]: bit i of word w is token 32 w + i, of the prompt or the output. The
  // sampler reads the counts of these tokens alone.
  TensorView seen;
  TensorView counts;  // int32 [S, V]: how often each token was output
};

struct RememberOptions {
  // Integer [T]: the request of each row, or one outside [0, S) for none. Else row t is request t.
  std::optional<TensorView> requests;
  bool prompt = false;  // the tokens are seen, but not counted as output
  Padding padding;
};

// Adds `tokens`, integer [T], to the history. Rows may share a request. A token outside [0, V) is
// passed over.
void remember(const History& history, const TensorView& tokens, const RememberOptions& options,
              Stream stream);

}  // namespace moegraph
