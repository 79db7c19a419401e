#pragma once

#include "math/order.h"
#include "moegraph/rows.h"

namespace moegraph::detail {

// What one look at some logits tells.
struct Summary {
  float largest = -kInfinity;  // of those that are not NaN
  bool has_nan = false;

  // Not fmaxf: for a signalling NaN, glibc's returns NaN and a GPU's the other value.
  MOEGRAPH_HD void add(float logit) {
    largest = logit > largest ? logit : largest;
    has_nan |= is_nan(logit);
  }
  MOEGRAPH_HD void add(const Summary& other) {
    add(other.largest);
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
