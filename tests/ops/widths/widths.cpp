#include "ops/widths/widths.h"

namespace moegraph::test {

std::vector<const detail::RowKernels*> row_kernels_of_every_width() {
  std::vector<const detail::RowKernels*> all = detail::supported_row_kernels();
#ifdef __x86_64__
  if (all.front() != &detail::kPortableKernels) all.push_back(&kFourLanes);
  if (all.front() == &detail::kAvx512Kernels) all.push_back(&kSixteenLanes);
#endif
  return all;
}

}  // namespace moegraph::test
