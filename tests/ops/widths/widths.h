#pragma once

#include <vector>

#include "simd/row_kernels.h"

namespace moegraph::test {

// On x86-64 only.
extern const detail::RowKernels kFourLanes;
extern const detail::RowKernels kSixteenLanes;

// The product's tables, and its vector loops at each other width that this processor can run.
std::vector<const detail::RowKernels*> row_kernels_of_every_width();

}  // namespace moegraph::test
