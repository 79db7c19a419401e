#pragma once

#include <array>

#include "math/order.h"
#include "moegraph/rows.h"

namespace moegraph::detail {

// What one look at some logits tells.
struct Summary {
  float largest = -kInfinity;  // of those that are not NaN
  bool has_nan = false;

  MOEGRAPH_HD void add(float logit) {
    largest = larger(largest, logit);
    has_nan |= is_nan(logit);
  }
  MOEGRAPH_HD void add(const Summary& other) {
    largest = larger(largest, other.largest);
    has_nan |= other.has_nan;
  }

  MOEGRAPH_HD float peak() const { return capped(largest); }
  MOEGRAPH_HD bool non_finite() const { return has_nan || largest == kInfinity; }
  MOEGRAPH_HD Status status() const {
    if (largest == -kInfinity) return Status::kEmpty;
    return non_finite() ? Status::kNonFinite : Status::kOk;
  }
};

// Two instructions a logit on a GPU: a sum of magnitudes is NaN only if one of them is.
template <std::size_t N>
MOEGRAPH_HD Summary summary_of(const std::array<float, N>& logits) {
  float largest = -kInfinity;
  float magnitudes = 0.0F;
  MOEGRAPH_UNROLL
  for (std::size_t i = 0; i < N; ++i) {
    largest = larger(largest, logits[i]);
    magnitudes += fabsf(logits[i]);
  }
  return {largest, is_nan(magnitudes)};
}

}  // namespace moegraph::detail
