#pragma once

// What the adapters need of a Projection, beside `experts`.

#include "moegraph/experts.h"

namespace moegraph::detail {

// Multiplies `x` [T, in] by a projection of one expert, into `out` [T, out], as `experts` would.
void linear(const TensorView& x, const Projection& projection, const Padding& padding,
            const TensorView& out, Stream stream);

// Writes each code times its scale, as a float32 product, to `out` [E * out, in].
void dequantize(const TensorView& weight, const TensorView& scales, const TensorView& out,
                Stream stream);

}  // namespace moegraph::detail
