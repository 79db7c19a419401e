#pragma once

// The vector types, and all the intrinsics. The loops above this are for 4, 8 or 16
// lanes: as many as the compiler's flags allow, or MOEGRAPH_LANES.
//
// Each file that includes this is compiled for other instructions than the rest. So all here has
// internal linkage, and calls no inline function that other files share: the linker could hand
// this copy to a processor that cannot run it.

#define HWY_COMPILE_ONLY_STATIC
#define HWY_IS_DEBUG_BUILD 0  // its assertions call into its library, which is not linked
#include <hwy/highway.h>

#include "simd/row_kernels.h"

#ifndef MOEGRAPH_LANES
#define MOEGRAPH_LANES (HWY_MAX_BYTES / 4)
#endif

namespace moegraph::detail::simd {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr int kLanes = MOEGRAPH_LANES;
inline constexpr const char* kTarget = HWY_ARCH_ARM             ? "neon"
                                       : HWY_TARGET == HWY_AVX2 ? "avx2"
                                                                : "avx512";
static_assert(kLanes >= 4 && kLanes <= kSpill);
static_assert(HWY_NATIVE_FMA, "the same bits need a MulAdd that is fused");

inline constexpr hn::FixedTag<float, kLanes> kF;
inline constexpr hn::FixedTag<std::int32_t, kLanes> kI;
inline constexpr hn::FixedTag<std::uint32_t, kLanes> kU;
inline constexpr hn::FixedTag<std::uint64_t, kLanes / 2> kWide;
using Floats = hn::Vec<decltype(kF)>;
using Ints = hn::Vec<decltype(kI)>;
using Words = hn::Vec<decltype(kU)>;
using Choice = hn::Mask<decltype(kF)>;

// std::array's functions are among those that other files share.
template <class T, int kSize>
using Array = T[kSize];  // NOLINT(*-avoid-c-arrays)

HWY_INLINE Floats splat(float value) { return hn::Set(kF, value); }
HWY_INLINE Choice is_number(Floats x) { return x == x; }  // NOLINT(misc-redundant-expression)

// `capped` and `larger` mirror math/order.h. What Min and Max make of a NaN differs by target.
#if HWY_TARGET == HWY_AVX2 && MOEGRAPH_LANES == 8

// x86 gives the second operand if either is NaN.
HWY_INLINE Floats capped(Floats x) { return hn::Min(splat(kLargest), x); }
HWY_INLINE Floats larger(Floats known, Floats x) { return hn::Max(x, known); }

HWY_INLINE Choice either_is_nan(Floats a, Floats b) {
  return {_mm256_cmp_ps(a.raw, b.raw, _CMP_UNORD_Q)};
}

// Highway's conversion spends three more instructions on overflow.
HWY_INLINE Ints truncated(Floats x) { return {_mm256_cvttps_epi32(x.raw)}; }

// Faster than the gather instruction, on AMD's processors by far.
HWY_INLINE Words gather(const Key* keys, const int* indices) {
  const auto key = [&](int lane) { return static_cast<int>(keys[indices[lane]]); };
  return {_mm256_setr_epi32(key(0), key(1), key(2), key(3), key(4), key(5), key(6), key(7))};
}

#else

HWY_INLINE Floats capped(Floats x) {
  return hn::IfThenElse(x > splat(kLargest), splat(kLargest), x);
}
HWY_INLINE Floats larger(Floats known, Floats x) { return hn::IfThenElse(x > known, x, known); }

HWY_INLINE Choice either_is_nan(Floats a, Floats b) {
  return hn::Not(hn::And(is_number(a), is_number(b)));
}

HWY_INLINE Ints truncated(Floats x) { return hn::ConvertTo(kI, x); }

HWY_INLINE Words gather(const Key* keys, const int* indices) {
  return hn::GatherIndex(kU, keys, hn::LoadU(kI, indices));
}

#endif

// One level of adding up vectors: the sums of neighbouring lanes, of `low` and then of `high`. The
// levels must run in turn from 0, since the lanes may be out of order until level 2 is done.
template <int kLevel>
HWY_INLINE Floats add_neighbours(Floats low, Floats high) {
#if HWY_TARGET == HWY_AVX2 && MOEGRAPH_LANES == 8
  // Shuffles across the halves of a vector are slow. So two levels keep each sum in its half, and
  // the third adds the halves, which restores the order.
  if constexpr (kLevel < 2) {
    return Floats{_mm256_shuffle_ps(low.raw, high.raw, _MM_SHUFFLE(2, 0, 2, 0))} +
           Floats{_mm256_shuffle_ps(low.raw, high.raw, _MM_SHUFFLE(3, 1, 3, 1))};
  } else if constexpr (kLevel == 2) {
    return hn::ConcatLowerLower(kF, high, low) + hn::ConcatUpperUpper(kF, high, low);
  }
#endif
  return hn::ConcatEven(kF, high, low) + hn::ConcatOdd(kF, high, low);
}

// Else g++ loads a vector anew for each instruction that uses it, and x86 has too few ports for
// that.
template <class Vector>
HWY_INLINE Vector in_a_register(Vector vector) {
#if HWY_ARCH_X86
  asm("" : "+v"(vector.raw));
#endif
  return vector;
}

// Bit i is lane i.
HWY_INLINE unsigned lanes_set(Choice chosen) {
  Array<std::uint8_t, 8> bytes;
  hn::StoreMaskBits(kF, chosen, bytes);
  return kLanes <= 8 ? bytes[0] : bytes[0] | bytes[1] << 8;
}

// packed_lanes gives the numbers of the chosen lanes, at the front.
#if MOEGRAPH_LANES <= 8

// Highway 1.0's Compress copies its table to the stack in every call.
struct Packings {
  alignas(64) Array<Array<std::uint8_t, kLanes>, 1 << kLanes> lanes{};

  constexpr Packings() {
    for (int set = 0; set < 1 << kLanes; ++set) {
      for (int lane = 0, count = 0; lane < kLanes; ++lane) {
        if ((set >> lane & 1) != 0) lanes[set][count++] = static_cast<std::uint8_t>(lane);
      }
    }
  }
};
inline constexpr Packings kPackings;

HWY_INLINE Ints packed_lanes(Choice chosen) {
  constexpr hn::FixedTag<std::uint8_t, kLanes> kBytes;
  return hn::PromoteTo(kI, hn::LoadU(kBytes, kPackings.lanes[lanes_set(chosen)]));
}

#else

HWY_INLINE Ints packed_lanes(Choice chosen) {
  return hn::Compress(hn::Iota(kI, 0), hn::RebindMask(kI, chosen));
}

// Highway's lookup wants indices in range. The instruction ignores their upper bits.
HWY_INLINE Floats by_low_nibble(Floats table, Words indices) {
  return {_mm512_permutexvar_ps(indices.raw, table.raw)};
}

#endif

}  // namespace
}  // namespace moegraph::detail::simd
