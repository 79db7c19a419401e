#pragma once

// Keys that take a few instructions and hold their expert, so that no two are equal. They rank as
// the exact keys do wherever two lie a margin apart.
//
// A rank value is moved into one binade. Its mantissa is then a fixed-point number of 23 bits, in
// what are called steps here, and leaves 9 bits for the expert. u is 2^-24.

#include <array>
#include <cmath>

#include "common/packed.cuh"
#include "gate/params.h"
#include "moegraph/detail/approximate.cuh"

namespace moegraph::detail {

inline constexpr Key kStep = 512;

// Of equal values, the lower expert has the greater key.
MOEGRAPH_DEVICE Key quick_key(float in_binade, int expert) {
  return bits_of(in_binade) * kStep + (kStep - 1 - expert);
}
MOEGRAPH_DEVICE int expert_in(Key key) { return static_cast<int>(~key % kStep); }

// Without a bias, experts rank by logit. Rounding keeps their order, so only two that fall on the
// same step of 2^-15 can be misranked. The binade here is the subnormal floats, which cost a GPU
// nothing extra. So a NaN, or a logit outside [-128, 128), shows as a bit above the mantissa.
MOEGRAPH_DEVICE float logit_in_binade(float logit) { return fmaf(logit, 0x1p-134F, 0x1p-127F); }
MOEGRAPH_DEVICE bool is_mantissa_alone(std::uint32_t bits) { return (bits & 0xFF800000U) == 0; }

// From 2^-5 on, a 16-bit logit is a whole number of steps: two on one step are a true tie. A key
// near that edge may have been rounded across it, so the margin ends only at 2^-4.
MOEGRAPH_DEVICE Key margin_of_half_logit(Key key) {
  constexpr Key kSixteenth = kStep << 11;
  const bool near_zero = key - (kKeySign - kSixteenth) < 2 * kSixteenth;
  return near_zero ? kStep : 0;
}

// Quick scores are for logits below this size.
inline constexpr float kQuickLogits = 127.0F;

// A sum of squares is NaN or too large if one of them is.
template <std::size_t N>
MOEGRAPH_DEVICE bool are_quick(const std::array<float, N>& logits) {
  float squares = 0.0F;
  MOEGRAPH_UNROLL
  for (std::size_t i = 0; i < N; ++i) squares = fmaf(logits[i], logits[i], squares);
  return squares < kQuickLogits * kQuickLogits;
}

// Within 6 u of the true value: exp2 and its argument err by (5 + 1.3 |x|) u, which the slope
// s (1 - s) brings down to 1.6 u; the sum adds 1 u and the reciprocal 3 u.
MOEGRAPH_DEVICE float quick_sigmoid(float logit) {
  return approximate_reciprocal(1.0F + approximate_exp2(logit * -kLog2E));
}

// Within 30 u of the true value. The logarithm, 2 atanh(s) with s <= 1/3, errs by (16 + 1.3 |x|) u
// of itself; the root halves that and adds 2 u. That is 9 u at x = 0. For a large x it is 2.5 u of
// the score, which is sqrt(127) at most.
MOEGRAPH_DEVICE float quick_sqrt_softplus(float logit) {
  const float decay = approximate_exp2(fabsf(logit) * -kLog2E);
  const float s = decay * approximate_reciprocal(2.0F + decay);
  const float z = s * s;
  float series = 2.0F / 13;
  MOEGRAPH_UNROLL
  for (int odd = 11; odd > 0; odd -= 2) series = fmaf(series, z, 2.0F / static_cast<float>(odd));
  return approximate_sqrt(fmaf(series, s, fmaxf(logit, 0.0F)));
}

MOEGRAPH_DEVICE float quick_score(Scoring scoring, float logit) {
  return scoring == Scoring::kSigmoid ? quick_sigmoid(logit) : quick_sqrt_softplus(logit);
}

// With a bias, experts rank by score + bias. That is moved into [2, 4), where a step is 4 u.
// Trained biases can share an offset far above their spread, so the first one is taken off all.
//
// Let S bound the scores, B the biases less the first, c, and let shrink be below 1 / (S + B). Then
// against the exact rank value, a key errs by less than 3.5 + |c| shrink / 4 steps:
//   the quick score, and the exact one     (6 + 3) u with S = 1, or (30 + 20) u with S = 12
//   rounding the bias less c               B u
//   rounding the exact sum                 (S + B + |c|) u
// which shrink to (10 + |c| shrink) u at most, and half a step for each of two roundings here.
template <int N>
class QuickBias {
 public:
  // The whole warp calls it, with each lane's biases.
  MOEGRAPH_DEVICE QuickBias(Scoring scoring, const std::array<float, N>& biases) {
    const float first = __shfl_sync(kFullWarp, biases[0], 0);
    float spread = 0.0F;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) {
      offsets_[i] = biases[i] - first;
      spread = larger_or_nan(spread, fabsf(offsets_[i]));
    }
    spread = float_of(warp_max(bits_of(spread)));
    shrink_ =
        0.99F * approximate_reciprocal(spread + (scoring == Scoring::kSigmoid ? 1.0F : 12.0F));
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) offsets_[i] = fmaf(offsets_[i], shrink_, 3.0F);
    is_usable_ = spread + fabsf(first) < 0x1p16F;
    margin_ = (8 + __float2uint_rn(0.5F * fabsf(first) * shrink_)) * kStep;
  }

  MOEGRAPH_DEVICE bool is_usable() const { return is_usable_; }
  MOEGRAPH_DEVICE Key margin() const { return margin_; }
  MOEGRAPH_DEVICE float in_binade(float score, int i) const {
    return fmaf(score, shrink_, offsets_[i]);
  }

 private:
  std::array<float, N> offsets_;
  float shrink_;
  Key margin_;
  bool is_usable_;
};

// The mean of two keys errs as they do. The experts in their low bits, and the rounding of the
// exact sum, add less than the keys' margin again. This returns half that mean, or half the best
// key. So the keys' own margin serves, and `worth + margin` cannot overflow.
MOEGRAPH_DEVICE Key quick_worth(const BestTwo& best, bool sums) {
  return best.first / 4 + (sums ? best.second : best.first) / 4;
}

}  // namespace moegraph::detail
