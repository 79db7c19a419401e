#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "moegraph/detail/portable.h"
#include "moegraph/dtype.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace moegraph::detail {

struct Float16 {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLargest = std::numeric_limits<float>::max();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

MOEGRAPH_HD std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
MOEGRAPH_HD float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }
MOEGRAPH_HD bool is_nan(float value) { return value != value; }

MOEGRAPH_HD float to_float(float value) { return value; }
MOEGRAPH_HD float to_float(BFloat16 value) { return float_of(std::uint32_t{value.bits} << 16); }
MOEGRAPH_HD float to_float(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const std::uint32_t sign = (value.bits & 0x8000U) << 16;
  const std::uint32_t rest = value.bits & 0x7FFFU;
  if (rest < 0x0400U) return float_of(sign | bits_of(static_cast<float>(rest) * 0x1p-24F));
  const std::uint32_t rebias = rest >= 0x7C00U ? 224 : 112;
  return float_of(sign | ((rest << 13) + (rebias << 23)));
#endif
}

// Drops the low `bits` bits, rounding to nearest and ties to even.
MOEGRAPH_HD std::uint32_t shift_rounded(std::uint32_t value, int bits) {
  return (value + (1U << (bits - 1)) - 1 + ((value >> bits) & 1U)) >> bits;
}

// Every NaN becomes the same one: processors differ in the payloads that they produce.
template <class T>
MOEGRAPH_HD T from_float(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return is_nan(value) ? kNan : value;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<std::uint16_t>(shift_rounded(bits_of(from_float<float>(value)), 16))};
  } else {
    if (is_nan(value)) return {0x7E00};
    const std::uint32_t sign = (bits_of(value) >> 16) & 0x8000U;
    const float size = float_of(bits_of(value) & 0x7FFFFFFFU);
    std::uint32_t rest = 0x7C00U;
    if (size < 0x1p-14F) {
      // Floats near 0.5 are spaced like float16's denormals, so the addition does the rounding.
      rest = bits_of(size + 0.5F) - bits_of(0.5F);
    } else if (size < 0x1p16F) {
      rest = shift_rounded(bits_of(size) - (112U << 23), 13);
    }
    return {static_cast<std::uint16_t>(sign | rest)};
  }
}

// Calls `visit` with a value of the C++ type of float16, bfloat16 or, otherwise, float32.
template <class Visit>
inline auto with_float_type(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat16) return visit(Float16{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  return visit(float{});
}

}  // namespace moegraph::detail
