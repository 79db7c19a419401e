#pragma once

// The GPU's approximate functions. Their bits differ between GPUs and from any CPU's, so they may
// only filter: a decision that lies within their error is made again with exact arithmetic.
//
// The bounds are those of the PTX ISA, in units of u = 2^-24. Subnormal arguments and results are
// flushed to zero. The emulator brings its own definitions, which err up to these bounds.

#include "moegraph/detail/portable.h"

namespace moegraph::detail {

#ifdef __CUDACC__
#define MOEGRAPH_APPROXIMATE(name, instruction)                          \
  MOEGRAPH_DEVICE float name(float x) {                                  \
    float result;                                                        \
    asm(#instruction ".approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x)); \
    return result;                                                       \
  }
#else
#define MOEGRAPH_APPROXIMATE(name, instruction) float name(float x);
#endif

MOEGRAPH_APPROXIMATE(approximate_exp2, ex2)        // 2 ulp from the rounded result: 5 u, relative
MOEGRAPH_APPROXIMATE(approximate_reciprocal, rcp)  // 1 ulp from it: 3 u, relative
MOEGRAPH_APPROXIMATE(approximate_sqrt, sqrt)       // 2 u, relative
MOEGRAPH_APPROXIMATE(approximate_log2, lg2)        // 4 u: absolute in (0.5, 2), else relative

#undef MOEGRAPH_APPROXIMATE

}  // namespace moegraph::detail
