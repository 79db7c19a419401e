#pragma once

#include "moegraph/align.h"

namespace moegraph {

// Gathers the rows of `x` [T, H], of any dtype, into `out` [length of sorted_ids, H], with zeros
// for filler. Of the alignment it reads sorted_ids, and the shape of slots.
void dispatch(const TensorView& x, const Alignment& alignment, const TensorView& out,
              Stream stream);

// Sums the rows of `y` [length of sorted_ids, H] (float32, float16 or bfloat16) into `out` [T, H]
// of the same dtype, times the float32 `weights` [T, k], in float32 and in pick order. Of the
// alignment it reads slots, and the shape of sorted_ids. A slot outside `y` counts as dropped.
void combine(const TensorView& y, const Alignment& alignment, const TensorView& weights,
             const TensorView& out, Stream stream);

}  // namespace moegraph
