#pragma once

// For code that both the host compiler and nvcc build.

#include <cstdint>

// MOEGRAPH_DEVICE is for code that only kernels call under nvcc; elsewhere it is plain C++.
#ifdef __CUDACC__
#define MOEGRAPH_HD __host__ __device__ __forceinline__
#define MOEGRAPH_DEVICE __device__ __forceinline__
#define MOEGRAPH_OUT_OF_LINE __device__ __noinline__
#else
#define MOEGRAPH_HD inline
#define MOEGRAPH_DEVICE inline
#define MOEGRAPH_OUT_OF_LINE inline
#endif

#ifdef __CUDA_ARCH__
#define MOEGRAPH_UNROLL _Pragma("unroll")
#define MOEGRAPH_PRAGMA(words) _Pragma(#words)
#define MOEGRAPH_UNROLL_BY(times) MOEGRAPH_PRAGMA(unroll times)
#else
#define MOEGRAPH_UNROLL
#define MOEGRAPH_UNROLL_BY(times)
#endif
#define MOEGRAPH_NO_UNROLL MOEGRAPH_UNROLL_BY(1)

namespace moegraph::detail {

// Calls into .cu files stand under `if constexpr (kWithCuda)`, so a build without nvcc links.
inline constexpr bool kWithCuda = MOEGRAPH_WITH_CUDA != 0;

// The upper half of a product. Of the plain form, nvcc makes an instruction more.
MOEGRAPH_HD std::uint32_t high_product(std::uint32_t a, std::uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);
#else
  return static_cast<std::uint32_t>(std::uint64_t{a} * b >> 32);
#endif
}

template <class T>
MOEGRAPH_HD constexpr T ceil_div(T value, T divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <class T>
MOEGRAPH_HD constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace moegraph::detail
