#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "moegraph/detail/float16.h"
#include "moegraph/detail/simt.cuh"
#include "moegraph/detail/strided.h"

namespace moegraph::detail {

// N words that move as one vector, or as several of 16 bytes.
template <int N>
struct alignas(std::min(4 * N, 16)) Packet {
  std::array<std::uint32_t, N> words;
};

// Whether each row of `width` elements is a run of whole 16-byte packets.
inline bool has_wide_rows(const AnyStrided& tensor, std::int64_t width) {
  const auto address = reinterpret_cast<std::intptr_t>(tensor.layout.data);
  const std::int64_t bytes = (tensor.layout.row_stride | width) * size_of(tensor.dtype);
  return tensor.layout.column_stride == 1 && (address | bytes) % 16 == 0;
}

// As fmaxf, but a NaN wins, as a positive one. So finding a NaN costs nothing more.
MOEGRAPH_DEVICE float larger_or_nan(float a, float b) {
#ifdef __CUDA_ARCH__
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return is_nan(a) || is_nan(b) ? kNan : std::max(a, b);
#endif
}

// The same for two pairs of 16-bit floats.
template <DType Type>
MOEGRAPH_DEVICE std::uint32_t larger_or_nan(std::uint32_t a, std::uint32_t b) {
  std::uint32_t result = 0;
#ifdef __CUDA_ARCH__
  if constexpr (Type == DType::kFloat16) {
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
#else
  using Half = std::conditional_t<Type == DType::kFloat16, Float16, BFloat16>;
  for (const int shift : {0, 16}) {
    const auto half_of = [&](std::uint32_t pair) {
      return to_float(Half{static_cast<std::uint16_t>(pair >> shift)});
    };
    result |= std::uint32_t{from_float<Half>(larger_or_nan(half_of(a), half_of(b))).bits} << shift;
  }
#endif
  return result;
}

// All ones in each half of the word whose highest bit is set.
MOEGRAPH_DEVICE std::uint32_t signs_of_halves(std::uint32_t pair) {
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %0, 0, 0xBB99;" : "+r"(pair));
  return pair;
#else
  return (pair >> 15 & 0x10001U) * 0xFFFFU;
#endif
}

// N consecutive floats of any dtype but float64, as they lie in memory. A thread waits for a load
// only when it unpacks it, so several can be in flight. The dtype costs a uniform branch, where a
// template argument would triple the kernels.
template <int N>
struct Packed {
  Packet<N / 2> low, high;  // 16-bit floats need only the first

  // `row` is aligned as a Packed is, and `first` is a multiple of N.
  MOEGRAPH_DEVICE void load(const char* row, bool wide, int first) {
    const auto* packets =
        reinterpret_cast<const Packet<N / 2>*>(row + static_cast<unsigned>(first * (wide ? 4 : 2)));
    low = read_input(packets);
    if (wide) high = read_input(packets + 1);
  }

  MOEGRAPH_DEVICE std::array<float, N> unpack(DType dtype) const {
    auto values = std::bit_cast<std::array<float, N>>(*this);
    if (dtype == DType::kBFloat16) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < N; ++i) {
        const std::uint32_t pair = low.words[i / 2];
        values[i] = float_of(i % 2 == 0 ? pair << 16 : pair & 0xFFFF0000U);
      }
    } else if (dtype == DType::kFloat16) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < N; ++i) {
        const std::uint32_t pair = low.words[i / 2];
        values[i] = to_float(Float16{static_cast<std::uint16_t>(pair >> (i % 2 * 16))});
      }
    }
    return values;
  }

  // The largest, or NaN if one is. Of 16-bit floats, an instruction compares two.
  template <DType Type>
  MOEGRAPH_DEVICE float peak_or_nan() const {
    static_assert(N == 8);
    const auto of_four = [](const auto& values, int i, const auto& larger) {
      return larger(larger(values[i], values[i + 1]), larger(values[i + 2], values[i + 3]));
    };
    if constexpr (Type == DType::kFloat32) {
      const auto larger = [](float a, float b) { return larger_or_nan(a, b); };
      return larger(of_four(unpack(Type), 0, larger), of_four(unpack(Type), 4, larger));
    } else {
      const auto larger = [](std::uint32_t a, std::uint32_t b) {
        return larger_or_nan<Type>(a, b);
      };
      const std::uint32_t pair = of_four(low.words, 0, larger);
      const auto values = Packed{{{pair}}}.unpack(Type);
      return larger_or_nan(values[0], values[1]);
    }
  }
};

// One element of the same dtypes.
MOEGRAPH_DEVICE float read_float(const char* address, DType dtype) {
  if (dtype == DType::kFloat32) return read_input(reinterpret_cast<const float*>(address));
  const std::uint16_t bits = read_input(reinterpret_cast<const std::uint16_t*>(address));
  return dtype == DType::kFloat16 ? to_float(Float16{bits}) : to_float(BFloat16{bits});
}

}  // namespace moegraph::detail
