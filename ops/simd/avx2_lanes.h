#pragma once

// What the AVX2 kernels share. For avx2.cpp alone.

#define HWY_COMPILE_ONLY_STATIC
#include <hwy/highway.h>

#include "simd/row_kernels.h"

static_assert(HWY_TARGET == HWY_AVX2, "the same bits need a MulAdd that is fused");

namespace moegraph::detail::avx2 {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr int kLanes = 8;
inline constexpr hn::FixedTag<float, kLanes> kF;
inline constexpr hn::FixedTag<std::int32_t, kLanes> kI;
inline constexpr hn::FixedTag<std::uint32_t, kLanes> kU;
inline constexpr hn::FixedTag<std::uint64_t, kLanes / 2> kWide;
using Floats = hn::Vec<decltype(kF)>;
using Ints = hn::Vec<decltype(kI)>;
using Words = hn::Vec<decltype(kU)>;

inline constexpr const RowKernels& kTail = kPortableKernels;

// std::array's functions are among those that other files share.
template <class T, int kSize>
using Array = T[kSize];  // NOLINT(*-avoid-c-arrays)

HWY_INLINE Floats splat(float value) { return hn::Set(kF, value); }
HWY_INLINE Floats load(const float* values) { return hn::LoadU(kF, values); }
HWY_INLINE Words load(const Key* keys) { return hn::LoadU(kU, keys); }
HWY_INLINE int whole_vectors(int size) { return size & -kLanes; }

// Fewer values than a vector holds, and then -Inf.
HWY_INLINE Floats load_tail(const float* values, int size) {
  Array<float, kLanes> padded;
  for (int i = 0; i < kLanes; ++i) padded[i] = i < size ? values[i] : -kInfinity;
  return load(padded);
}

template <class Function>
HWY_INLINE void transform(const float* values, int size, float* out, Function function) {
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) hn::StoreU(function(load(values + i)), kF, out + i);
  if (end == size) return;
  Array<float, kLanes> tail;
  hn::StoreU(function(load_tail(values + end, size - end)), kF, tail);
  for (int i = end; i < size; ++i) out[i] = tail[i - end];
}

HWY_INLINE auto is_number(Floats x) { return x == x; }  // NOLINT(misc-redundant-expression)

// On x86, Min and Max give their second operand if either is NaN.
HWY_INLINE Floats capped(Floats x) { return hn::Min(splat(kLargest), x); }

template <class Tag>
HWY_INLINE unsigned lanes_set(Tag tag, hn::Mask<Tag> mask) {
  Array<std::uint8_t, 8> bytes;
  hn::StoreMaskBits(tag, mask, bytes);
  return bytes[0];
}

// Highway 1.0's CompressStore copies its table to the stack in every call.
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

// The numbers of the lanes in `set`, at the front.
HWY_INLINE Ints packed_lanes(unsigned set) {
  return hn::PromoteTo(kI, hn::LoadU(hn::FixedTag<std::uint8_t, kLanes>(), kPackings.lanes[set]));
}

// Writes a whole vector that starts with the chosen lanes, and returns their number.
HWY_INLINE int append(Floats x, hn::Mask<decltype(kF)> chosen, float* out) {
  const unsigned set = lanes_set(kF, chosen);
  hn::StoreU(hn::TableLookupLanes(x, hn::IndicesFromVec(kF, packed_lanes(set))), kF, out);
  return __builtin_popcount(set);
}

}  // namespace moegraph::detail::avx2
