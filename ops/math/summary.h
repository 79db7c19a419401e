#pragma once

#include <cmath>

#include "math/order.h"
#include "moegraph/rows.h"

namespace moegraph::detail {

// What one look at some logits tells.
struct Summary {
  float largest = -kInfinity;  // of those that are not NaN
  bool has_nan = false;

  MOEGRAPH_HD void add(float logit) {
    largest = fmaxf(largest, logit);
    has_nan |= is_nan(logit);
  }
  MOEGRAPH_HD void add(const Summary& other) {
    largest = fmaxf(largest, other.largest);
    has_nan |= other.has_nan;
  }

  MOEGRAPH_HD float peak() const { return capped(largest); }
  MOEGRAPH_HD bool non_finite() const { return has_nan || largest == kInfinity; }
  MOEGRAPH_HD Status status() const {
    if (largest == -kInfinity) return Status::kEmpty;
    return non_finite() ? Status::kNonFinite : Status::kOk;
  }
};

}  // namespace moegraph::detail
