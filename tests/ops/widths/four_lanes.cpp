// The code that NEON gets, on half of AVX2's vectors.

#define MOEGRAPH_LANES 4

#include "ops/widths/widths.h"
#include "simd/vector_kernels.h"

namespace moegraph::test {

constinit const detail::RowKernels kFourLanes = detail::simd::kernels_named("four lanes");

}  // namespace moegraph::test
