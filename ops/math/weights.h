#pragma once

// The formats of the experts' weights, and the order in which a row of them is summed.
//
// A row is a run of 32-bit words. Word w goes to partial sum w % 32 by `add_word`. The partial sums
// are then added in pairs of neighbours, level by level. That order fits a warp's 16-byte loads and
// CPU vectors of any width, so all give the same bits.

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "moegraph/detail/float16.h"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace moegraph::detail {

enum class Format : std::uint8_t { kFloat32, kFloat16, kBFloat16, kFp8, kFp4, kInt4 };

inline constexpr int kPartialSums = 32;
inline constexpr int kSumLevels = 5;
// A block of weights is a multiple of this wide, so no 16 bytes have two scales.
inline constexpr int kScaleWidth = 32;

MOEGRAPH_HD constexpr bool is_quantized(Format format) { return format >= Format::kFp8; }

// How many weights a word holds.
MOEGRAPH_HD constexpr int per_word(Format format) {
  if (is_quantized(format)) return format == Format::kFp8 ? 4 : 8;
  return format == Format::kFloat32 ? 1 : 2;
}

template <Format F>
using WordValues = std::array<float, per_word(F)>;

// Calls `visit.template operator()<format>()`.
template <class Visit>
inline auto with_format(Format format, const Visit& visit) {
  if (format == Format::kFloat32) return visit.template operator()<Format::kFloat32>();
  if (format == Format::kFloat16) return visit.template operator()<Format::kFloat16>();
  if (format == Format::kBFloat16) return visit.template operator()<Format::kBFloat16>();
  if (format == Format::kFp8) return visit.template operator()<Format::kFp8>();
  if (format == Format::kFp4) return visit.template operator()<Format::kFp4>();
  return visit.template operator()<Format::kInt4>();
}

// A narrow float at the top of `bits`. Its exponent and mantissa are moved under those of a
// float16, which makes its denormals denormal there, and a product then mends the exponent's bias.
// In a float32 they would be lost on a CPU that flushes denormals.
template <int ExponentBits, int MantissaBits>
MOEGRAPH_HD float narrow_float(std::uint32_t bits) {
  constexpr std::uint32_t kFields = ((1U << (ExponentBits + MantissaBits)) - 1)
                                    << (26 - MantissaBits);
  constexpr float kRebias = 1 << (16 - (1 << (ExponentBits - 1)));
  const auto moved =
      static_cast<std::uint32_t>(static_cast<std::int32_t>(bits) >> (5 - ExponentBits));
  return to_float(Float16{static_cast<std::uint16_t>((moved & (0x80000000U | kFields)) >> 16)}) *
         kRebias;
}

// The value at place `at` of a word, before any scale. It is exact.
template <Format F>
MOEGRAPH_HD float decode(std::uint32_t word, int at) {
  if constexpr (F == Format::kFloat32) {
    return float_of(word);
  } else if constexpr (F == Format::kFloat16) {
    return to_float(Float16{static_cast<std::uint16_t>(word >> (16 * at))});
  } else if constexpr (F == Format::kBFloat16) {
    return float_of(at == 0 ? word << 16 : word & 0xFFFF0000U);
  } else if constexpr (F == Format::kFp8) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    const auto two_codes = static_cast<__nv_fp8x2_storage_t>(word >> (at / 2 * 16));
    const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(two_codes, __NV_E4M3);
    return to_float(Float16{at % 2 == 0 ? halves.x : halves.y});
#else
    const float value = narrow_float<4, 3>(word << (24 - 8 * at));
    return fabsf(value) > 448.0F ? kNan : value;
#endif
  } else if constexpr (F == Format::kFp4) {
    return narrow_float<2, 1>(word << (28 - 4 * at));
  } else {
    // The nibble goes into the mantissa of a power of two: a GPU converts integers slowly.
    const int shift = 4 * (at % 4);
    const std::uint32_t power = (150U - shift) << 23;
    return float_of(((word >> (at / 4 * 16)) & (15U << shift)) | power) - (float_of(power) + 8.0F);
  }
}

template <Format F>
MOEGRAPH_HD WordValues<F> decode(std::uint32_t word) {
  WordValues<F> values;
  MOEGRAPH_UNROLL
  for (int at = 0; at < per_word(F); ++at) values[at] = decode<F>(word, at);
  return values;
}

// `bits` holds a scale of this dtype. uint8 is E8M0: a bare exponent, with 255 for NaN.
MOEGRAPH_HD float scale_of(std::uint32_t bits, DType dtype) {
  if (dtype == DType::kUInt8)
    return bits == 255 ? kNan : bits == 0 ? 0x1p-127F : float_of(bits << 23);
  if (dtype == DType::kFloat16) return decode<Format::kFloat16>(bits, 0);
  return float_of(dtype == DType::kBFloat16 ? bits << 16 : bits);
}

// A quantised word is summed first and scaled once. So no weight is ever rounded.
template <Format F>
MOEGRAPH_HD float add_word(float sum, const WordValues<F>& weights, const WordValues<F>& x,
                           float scale) {
  float part = is_quantized(F) ? weights[0] * x[0] : fmaf(weights[0], x[0], sum);
  MOEGRAPH_UNROLL
  for (int at = 1; at < per_word(F); ++at) part = fmaf(weights[at], x[at], part);
  return is_quantized(F) ? fmaf(part, scale, sum) : part;
}

// Adds neighbours, level by level.
template <std::size_t Count>
MOEGRAPH_HD float add_pairwise(std::array<float, Count> sums) {
  MOEGRAPH_UNROLL
  for (std::size_t count = Count / 2; count > 0; count /= 2) {
    MOEGRAPH_UNROLL
    for (std::size_t i = 0; i < count; ++i) sums[i] = sums[2 * i] + sums[2 * i + 1];
  }
  return sums[0];
}

}  // namespace moegraph::detail
