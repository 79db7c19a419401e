#pragma once

#include <cstdint>

#include "moegraph/tensor.h"

namespace moegraph::detail {

// The addresses from a tensor's first byte to the one past its last. Empty if it has no elements.
struct Extent {
  std::intptr_t low = 0;
  std::intptr_t high = 0;

  bool meets(const Extent& other) const { return low < other.high && other.low < high; }
};

Extent extent_of(const TensorView& view);

// False if the two share no element. That is known for tensors that lie apart, and for different
// columns of the same rows, such as the q, k and v of one projection.
bool may_overlap(const TensorView& first, const TensorView& second);

}  // namespace moegraph::detail
