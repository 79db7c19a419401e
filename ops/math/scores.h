#pragma once

// The gate's element-wise scores. A NaN logit scores 0.

#include <cmath>

#include "math/elementary.h"
#include "math/order.h"

namespace moegraph::detail {

MOEGRAPH_HD float sigmoid(float logit) {
  const float decay = exp_nonpositive(-fabsf(logit));
  return (logit >= 0.0F ? 1.0F : decay) / (1.0F + decay);
}

MOEGRAPH_HD float sqrt_softplus(float logit) {
  const float decay = exp_nonpositive(-fabsf(logit));
  return sqrtf((logit > 0.0F ? capped(logit) : 0.0F) + log_one_plus(decay, 1.0F + decay));
}

}  // namespace moegraph::detail
