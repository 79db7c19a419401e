// Compiled for this architecture's usual SIMD: AVX2 or NEON.

#include "simd/vector_kernels.h"

namespace moegraph::detail {

constinit const RowKernels kVectorKernels = simd::kernels_named(simd::kTarget);

#ifdef __x86_64__
constinit const RowKernels kAvx512Kernels = [] {
  RowKernels kernels = simd::kernels_named("avx2+avx512");
  kernels.multiply = multiply_with_avx512;
  return kernels;
}();
#endif

}  // namespace moegraph::detail
