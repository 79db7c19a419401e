#pragma once

#include "moegraph/stream.h"
#include "moegraph/tensor.h"

namespace moegraph::detail {

// A layer's static KV cache. R is requests, H heads of keys, and S slots.
struct CachedStates {
  TensorView keys;    // [R, H, S, D], contiguous in its last two axes
  TensorView values;  // [R, H, S, Dv], likewise
  TensorView mask;    // [R, 1, T, S], added to the scores; query q takes its row q % T
  TensorView length;  // int64 [1]: no slot from here on is read
};

// The attention of a decoding step on a CPU: `queries` [R, H, Q, D] give `out` [R, H, Q, Dv].
// It computes in float32, and a query's result does not depend on the others or on the threads.
void attend(const TensorView& queries, const CachedStates& cache, float scale,
            const TensorView& out, HostStream& stream);

}  // namespace moegraph::detail
