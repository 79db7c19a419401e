#pragma once

// Unnormalised probability as an integer, so that a sum is the same in any order.

#include <cstdint>

#include "math/elementary.h"
#include "math/order.h"

namespace moegraph::detail {

using Mass = std::uint64_t;

// The best token's mass. 2^20 such fit in 62 bits, and truncating them all loses under 2^-22.
inline constexpr int kPeakMassBits = 42;
inline constexpr float kPeakMass = static_cast<float>(Mass{1} << kPeakMassBits);

struct Softmax {
  float peak;  // the row's largest logit, capped
  float inverse_temperature = 1.0F;

  MOEGRAPH_HD float exponent(float logit) const {
    return (capped(logit) - peak) * inverse_temperature;
  }

  // In [0, 1]; 0 for NaN and -Inf.
  MOEGRAPH_HD float weight(float logit) const { return exp_nonpositive(exponent(logit)); }

  // weight(logit) * kPeakMass, rounded down.
  MOEGRAPH_HD Mass mass(float logit) const { return mass_of_capped(capped(logit)); }
  MOEGRAPH_HD Mass mass_of_capped(float logit) const {
    constexpr float kMassless = -40.0F;
    const float x = larger(kMassless, (logit - peak) * inverse_temperature);
    return static_cast<Mass>(scaled_exp<kPeakMassBits>(x));
  }
};

}  // namespace moegraph::detail
