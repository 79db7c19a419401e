#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "moegraph/detail/float16.h"
#include "moegraph/detail/simt.cuh"

namespace moegraph::detail {

// N consecutive elements of a row in one thread's registers. They stay packed until they are used,
// so that several loads can be in flight.
template <class T, int N>
class Run {
 public:
  // Elements from `size` on read as -Inf, and are not touched.
  MOEGRAPH_DEVICE void load(const T* row, std::int64_t stride, std::int64_t first,
                            std::int64_t size) {
    if (stride == 1 && first + N <= size && is_aligned(row + first)) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < kVectors; ++i)
        vectors_[i] = reinterpret_cast<const Vector*>(row + first)[i];
      return;
    }
    vectors_ = gather(row, stride, first, size);
  }

  MOEGRAPH_DEVICE std::array<float, N> values() const {
    const auto elements = std::bit_cast<std::array<T, N>>(vectors_);
    std::array<float, N> values;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) values[i] = to_float(elements[i]);
    return values;
  }

  // Writes those before `size`.
  MOEGRAPH_DEVICE static void store(const std::array<T, N>& elements, T* row, std::int64_t stride,
                                    std::int64_t first, std::int64_t size) {
    if (stride == 1 && first + N <= size && is_aligned(row + first)) {
      const auto vectors = std::bit_cast<Vectors>(elements);
      MOEGRAPH_UNROLL
      for (int i = 0; i < kVectors; ++i) reinterpret_cast<Vector*>(row + first)[i] = vectors[i];
      return;
    }
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) {
      if (first + i < size) row[(first + i) * stride] = elements[i];
    }
  }

 private:
  using Vector = std::conditional_t<N * sizeof(T) >= sizeof(uint4), uint4, uint2>;
  static constexpr int kVectors = N * sizeof(T) / sizeof(Vector);
  using Vectors = std::array<Vector, kVectors>;

  MOEGRAPH_DEVICE static bool is_aligned(const T* address) {
    return reinterpret_cast<std::uintptr_t>(address) % sizeof(Vector) == 0;
  }

  // Inlined, its N addresses would be hoisted out of the callers' loops and fill the registers.
  MOEGRAPH_OUT_OF_LINE static Vectors gather(const T* row, std::int64_t stride, std::int64_t first,
                                             std::int64_t size) {
    std::array<T, N> elements;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) {
      elements[i] = first + i < size ? row[(first + i) * stride] : from_float<T>(-kInfinity);
    }
    return std::bit_cast<Vectors>(elements);
  }

  Vectors vectors_;
};

}  // namespace moegraph::detail
