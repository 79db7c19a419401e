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

// The bits of (1 or decay) / (1 + decay), for 0 and every normal decay up to 1. A GPU's division
// ends in a branch, which makes a lane's quotients wait for one another.
MOEGRAPH_HD float sigmoid_quotient(float numerator, float divisor) {
  float inverse = fmaf(fmaf(32.0F / 99, divisor, -144.0F / 99), divisor, 210.0F / 99);
  inverse = fmaf(fmaf(-divisor, inverse, 1.0F), inverse, inverse);
  inverse = fmaf(fmaf(-divisor, inverse, 1.0F), inverse, inverse);
  inverse = larger(0x1.000002p-1F, inverse);  // Newton's steps stall at 1/2 for the float below 2
  const float quotient = numerator * inverse;
  return fmaf(fmaf(-divisor, quotient, numerator), inverse, quotient);
}

MOEGRAPH_HD float sigmoid_by_fma(float logit) {
  const float decay = exp_nonpositive(-fabsf(logit));
  return sigmoid_quotient(logit >= 0.0F ? 1.0F : decay, 1.0F + decay);
}

MOEGRAPH_HD float sqrt_softplus(float logit) {
  const float decay = exp_nonpositive(-fabsf(logit));
  return sqrtf((logit > 0.0F ? capped(logit) : 0.0F) + log_one_plus(decay, 1.0F + decay));
}

}  // namespace moegraph::detail
