// The one file compiled for this architecture's SIMD: AVX2 or NEON.

#include "simd/vector_kernels.h"

namespace moegraph::detail {

constinit const RowKernels kVectorKernels = simd::kernels_named(simd::kTarget);

}  // namespace moegraph::detail
