#include "ops/widths/widths.h"

namespace moegraph::test {

std::vector<const detail::RowKernels*> row_kernels_of_every_width() {
  std::vector<const detail::RowKernels*> all = detail::supported_row_kernels();
#ifdef __x86_64__
  if (all.front() != &detail::kVectorKernels) return all;
  all.push_back(&kFourLanes);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    all.push_back(&kSixteenLanes);
  }
#endif
  return all;
}

}  // namespace moegraph::test
