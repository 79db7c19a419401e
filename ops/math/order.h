#pragma once

// The one order in which experts and tokens are ranked: by value, then by lower index.

#include <cmath>
#include <cstdint>

#include "moegraph/detail/float16.h"

namespace moegraph::detail {

// +Inf counts as the largest float. NaN passes.
MOEGRAPH_HD float capped(float value) { return value > kLargest ? kLargest : value; }

MOEGRAPH_HD bool is_finite(float value) { return fabsf(value) <= kLargest; }

// Passes over a NaN `value`; either zero may win. For a signalling NaN, glibc's fmaxf returns NaN.
MOEGRAPH_HD float larger(float known, float value) {
#ifdef __CUDA_ARCH__
  return fmaxf(known, value);
#else
  return value > known ? value : known;
#endif
}

// A float as an integer of the same order.
using Key = std::uint32_t;
inline constexpr Key kNoKey = 0;   // out of the running: picked already, or beyond the row
inline constexpr Key kNanKey = 1;  // below every number, yet it can still be picked
inline constexpr Key kKeySign = 0x80000000U;

MOEGRAPH_HD Key key_of_finite(float value) {
  const std::uint32_t bits = bits_of(value + 0.0F);  // the addition turns -0 into +0
  return bits ^ (static_cast<Key>(static_cast<std::int32_t>(bits) >> 31) | kKeySign);
}

MOEGRAPH_HD Key key_of(float value) {
  return is_nan(value) ? kNanKey : key_of_finite(capped(value));
}

// NaN for kNoKey and kNanKey.
MOEGRAPH_HD float value_of(Key key) {
  return float_of((key & kKeySign) != 0 ? key ^ kKeySign : ~key);
}

// A key and an index in one integer: greater is better, and no two in a row are equal.
using Rank = std::uint64_t;
inline constexpr int kIndexBits = 20;
inline constexpr int kRankBits = 32 + kIndexBits;
inline constexpr int kLastIndex = (1 << kIndexBits) - 1;

MOEGRAPH_HD constexpr Rank rank_of(Key key, int index) {
  return Rank{key} << kIndexBits | static_cast<Rank>(kLastIndex - index);
}
MOEGRAPH_HD Key key_in(Rank rank) { return static_cast<Key>(rank >> kIndexBits); }
MOEGRAPH_HD int index_in(Rank rank) { return kLastIndex - static_cast<int>(rank & kLastIndex); }

// The worst rank that a finite value can have: the key is that of -kLargest.
inline constexpr Rank kLastFinite = rank_of(0x00800000U, kLastIndex);

// Better than any value's rank. As a Prefix, it is empty.
inline constexpr Rank kBeforeAll = rank_of(~Key{0}, 0);

// Tests `rank_of(key_of(value), index) >= last` without forming the key.
struct Prefix {
  float last_value;
  int last_index;

  MOEGRAPH_HD explicit Prefix(Rank last)
      : last_value(value_of(key_in(last))), last_index(index_in(last)) {}

  MOEGRAPH_HD bool holds(float value, int index) const {
    return index <= last_index ? capped(value) >= last_value : capped(value) > last_value;
  }
};

}  // namespace moegraph::detail
