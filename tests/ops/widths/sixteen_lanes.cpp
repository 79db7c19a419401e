// Compiled for AVX-512.

#define MOEGRAPH_LANES 16

#include "ops/widths/widths.h"
#include "simd/vector_kernels.h"

namespace moegraph::test {

constinit const detail::RowKernels kSixteenLanes = detail::simd::kernels_named("sixteen lanes");

}  // namespace moegraph::test
