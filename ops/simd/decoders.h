#pragma once

// `decode` of math/weights.h, for a vector of words. Only a NaN's sign may differ, which no result
// shows. Each decode<F, kAt> repeats the work that all kAt share, and the compiler merges it.

#include <bit>

#include "simd/lanes.h"

namespace moegraph::detail::simd {
namespace {

inline constexpr hn::FixedTag<std::uint8_t, 4 * kLanes> kB;
using Bytes = hn::Vec<decltype(kB)>;

inline constexpr Array<float, 16> kFp4Values{0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                             -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

template <int kAt>
HWY_INLINE Floats decode_bfloat16(Words words) {
  return hn::BitCast(kF, kAt == 0 ? hn::ShiftLeft<16>(words) : words & hn::Set(kU, 0xFFFF0000U));
}

template <int kAt>
HWY_INLINE Floats decode_float16(Words words) {
  const Words half = kAt == 0 ? words & hn::Set(kU, 0xFFFF) : hn::ShiftRight<16>(words);
  const auto halves = hn::DemoteTo(hn::FixedTag<std::uint16_t, kLanes>(), hn::BitCast(kI, half));
  return hn::PromoteTo(kF, hn::BitCast(hn::FixedTag<hwy::float16_t, kLanes>(), halves));
}

// bfloat16 holds every FP8 and FP4 value. So a code's two bytes as a bfloat16 are looked up, for
// all the bytes of a vector at once, and then joined.
struct ByteTables {
  alignas(16) Array<std::uint8_t, 16> low{};
  alignas(16) Array<std::uint8_t, 16> high{};

  // `bits_at(index)` gives the bits of a float32.
  constexpr explicit ByteTables(const auto& bits_at) {
    for (int index = 0; index < 16; ++index) {
      low[index] = static_cast<std::uint8_t>(bits_at(index) >> 16);
      high[index] = static_cast<std::uint8_t>(bits_at(index) >> 24);
    }
  }
};

HWY_INLINE Bytes look_up(const Array<std::uint8_t, 16>& table, Bytes indices) {
  return hn::TableLookupBytes(hn::LoadDup128(kB, table), indices);
}

// In each 16 bytes: the lower halves of the four words, then their upper halves. `join` undoes it.
HWY_INLINE Bytes halves_apart(Words words) {
  alignas(16) static constexpr Array<std::uint8_t, 16> kOrder{0, 1, 4, 5, 8,  9,  12, 13,
                                                              2, 3, 6, 7, 10, 11, 14, 15};
  return hn::TableLookupBytes(hn::BitCast(kB, words), hn::LoadDup128(kB, kOrder));
}

// The bfloat16 that was made from byte kByte of each word.
template <int kByte>
HWY_INLINE Floats join(Bytes low, Bytes high) {
  const Bytes pairs =
      kByte < 2 ? hn::InterleaveLower(kB, low, high) : hn::InterleaveUpper(kB, low, high);
  return decode_bfloat16<kByte % 2>(hn::BitCast(kU, pairs));
}

// The bits of an FP8 code as a float32, if it is a normal number.
constexpr std::uint32_t as_normal_fp8(std::uint32_t code) {
  return (code & 0x80) << 24 | (((code & 0x7F) << 20) + ((127 - 7) << 23));
}

inline constexpr ByteTables kFp8ByHighNibble([](int nibble) { return as_normal_fp8(nibble << 4); });

// `(code + 1) & 0x7F` is 0 for NaN, 1 for zero and 2 to 8 for the denormals.
inline constexpr int kFp8Specials = 9;

// The bits that `as_normal_fp8` gets wrong in each of those. The next entry serves all other codes.
inline constexpr ByteTables kFp8Flips([](int special) {
  if (special >= kFp8Specials) return 0U;
  const float value = special == 0 ? kNan : static_cast<float>(special - 1) * 0x1p-9F;
  return std::bit_cast<std::uint32_t>(value) ^ as_normal_fp8((special - 1) & 0x7F);
});

template <int kAt>
HWY_INLINE Floats decode_fp8(Words words) {
  const Bytes codes = halves_apart(words);
  const Bytes low = hn::ShiftLeft<4>(codes);  // as in `as_normal_fp8`, so without a table
  const Bytes high = look_up(kFp8ByHighNibble.high, hn::ShiftRight<4>(codes));
  const Bytes special =
      hn::Min((codes + hn::Set(kB, 1)) & hn::Set(kB, 0x7F), hn::Set(kB, kFp8Specials));
  return join<kAt>(low ^ look_up(kFp8Flips.low, special), high ^ look_up(kFp8Flips.high, special));
}

#if MOEGRAPH_LANES == 16

template <Format F, int kAt>
HWY_INLINE Floats decode_nibble(Words words) {
  const Floats table = F == Format::kFp4 ? load(kFp4Values) : hn::Iota(kF, -8);
  return by_low_nibble(table, hn::ShiftRight<4 * kAt>(words));
}

#else

inline constexpr ByteTables kFp4([](int code) {
  return std::bit_cast<std::uint32_t>(kFp4Values[code]);
});

template <Format F, int kAt>
HWY_INLINE Floats decode_nibble(Words words) {
  if constexpr (F == Format::kFp4) {
    const Bytes both = halves_apart(words);
    const Bytes codes = kAt % 2 == 0 ? both & hn::Set(kB, 15) : hn::ShiftRight<4>(both);
    return join<kAt / 2>(look_up(kFp4.low, codes), look_up(kFp4.high, codes));
  } else {
    const Ints twos_complement = hn::BitCast(kI, words ^ hn::Set(kU, 0x88888888U));
    return hn::ConvertTo(kF, hn::ShiftRight<28>(hn::ShiftLeft<28 - 4 * kAt>(twos_complement)));
  }
}

#endif

template <Format F, int kAt>
HWY_INLINE Floats decode(Words words) {
  if constexpr (F == Format::kFloat32) {
    return hn::BitCast(kF, words);
  } else if constexpr (F == Format::kFloat16) {
    return decode_float16<kAt>(words);
  } else if constexpr (F == Format::kBFloat16) {
    return decode_bfloat16<kAt>(words);
  } else if constexpr (F == Format::kFp8) {
    return decode_fp8<kAt>(words);
  } else {
    return decode_nibble<F, kAt>(words);
  }
}

}  // namespace
}  // namespace moegraph::detail::simd
