// The one loop that is also compiled for AVX-512, which decodes a nibble in one instruction.

#define MOEGRAPH_LANES 16

#include "simd/products.h"

namespace moegraph::detail {

void multiply_with_avx512(const RowProduct& job) { simd::multiply(job); }

}  // namespace moegraph::detail
