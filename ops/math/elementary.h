#pragma once

// exp and log from IEEE operations alone, since libm and CUDA's math library round differently.

#include <cmath>
#include <cstdint>

#include "moegraph/detail/float16.h"

namespace moegraph::detail {

inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kLn2High = 0.693359375F;  // few bits, so its small multiples are exact
inline constexpr float kLn2Low = -2.12194440e-4F;
inline constexpr float kExpUnderflow = -87.33654F;  // ln 2^-126, rounded up
inline constexpr float kRoundingShift = 0x1.8p23F;  // adding it leaves an integer in the low bits

// exp(r) for |r| <= ln(2) / 2 by Taylor's series. `Lanes` makes it serve floats and SIMD vectors.
template <class Lanes, class Value>
MOEGRAPH_HD Value exp_series(Lanes lanes, Value r) {
  Value sum = lanes.fma(lanes.splat(1.0F / 5040), r, lanes.splat(1.0F / 720));
  sum = lanes.fma(sum, r, lanes.splat(1.0F / 120));
  sum = lanes.fma(sum, r, lanes.splat(1.0F / 24));
  sum = lanes.fma(sum, r, lanes.splat(1.0F / 6));
  sum = lanes.fma(sum, r, lanes.splat(0.5F));
  sum = lanes.fma(sum, r, lanes.splat(1.0F));
  return lanes.fma(sum, r, lanes.splat(1.0F));
}

struct OneLane {
  MOEGRAPH_HD static float splat(float value) { return value; }
  MOEGRAPH_HD static float fma(float a, float b, float c) { return fmaf(a, b, c); }
};

// exp(x) * 2^Power for an even Power, where that is a normal float.
template <int Power>
MOEGRAPH_HD float scaled_exp(float x) {
  constexpr float kShift = kRoundingShift + Power;
  const float shifted = fmaf(x, kLog2E, kShift);
  const float power = shifted - kShift;
  const float r = fmaf(power, -kLn2Low, fmaf(power, -kLn2High, x));
  return float_of(bits_of(exp_series(OneLane{}, r)) + (bits_of(shifted) << 23));
}

// For x <= 0. Gives 0 below 2^-126, and for NaN.
MOEGRAPH_HD float exp_nonpositive(float x) {
  const float result = scaled_exp<0>(x);
  return x >= kExpUnderflow ? result : 0.0F;
}

inline constexpr float kSqrtHalf = 0.70710678F;

// log(1 + x) for 1 + x in [sqrt(1/2), sqrt(2)], as 2 atanh(x / (2 + x)).
MOEGRAPH_HD float log1p_near_zero(float x) {
  const float s = x / (2.0F + x);
  const float z = s * s;
  const float tail = fmaf(fmaf(fmaf(2.0F / 9, z, 2.0F / 7), z, 2.0F / 5), z, 2.0F / 3) * z;
  return fmaf(s, tail - x, x);  // 2s = x - s x, which keeps the leading term exact
}

// For finite x > 0.
MOEGRAPH_HD float log_positive(float x) {
  const bool denormal = x < 0x1p-126F;
  const std::uint32_t bits = bits_of(denormal ? x * 0x1p24F : x);
  const std::int32_t exponent = static_cast<std::int32_t>(bits - bits_of(kSqrtHalf)) >> 23;
  const float mantissa = float_of(bits - (static_cast<std::uint32_t>(exponent) << 23));
  const auto power = static_cast<float>(exponent - (denormal ? 24 : 0));
  return fmaf(power, kLn2High, fmaf(power, kLn2Low, log1p_near_zero(mantissa - 1.0F)));
}

// log(1 + x) for x in (-1, 1], given 1 + x as well: the caller may know it more precisely.
MOEGRAPH_HD float log_one_plus(float x, float one_plus_x) {
  const bool near_zero = one_plus_x >= kSqrtHalf && one_plus_x <= 2 * kSqrtHalf;
  return near_zero ? log1p_near_zero(x) : log_positive(one_plus_x);
}

}  // namespace moegraph::detail
