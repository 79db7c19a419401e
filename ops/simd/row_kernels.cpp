#include "simd/row_kernels.h"

#include <atomic>

#include "moegraph/detail/simd_target.h"

namespace moegraph::detail {
namespace {

std::atomic<const RowKernels*>& chosen() {
  static std::atomic<const RowKernels*> kernels = supported_row_kernels().front();
  return kernels;
}

}  // namespace

// Highway's own run-time dispatch needs its shared library; this needs the headers alone.
std::vector<const RowKernels*> supported_row_kernels() {
#if defined(__aarch64__)
  return {&kVectorKernels, &kPortableKernels};
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      return {&kAvx512Kernels, &kVectorKernels, &kPortableKernels};
    }
    return {&kVectorKernels, &kPortableKernels};
  }
#endif
  return {&kPortableKernels};
}

const RowKernels& row_kernels() { return *chosen().load(std::memory_order_relaxed); }

// The arithmetic fills a processor's queues, so that it asks for too few lines ahead by itself.
// Zen 4 keeps up unaided, and prefetching each line would cost it a sixth of its speed. Zen 3, of
// the same family but without AVX-512, is fastest with half as many lines ahead.
int best_prefetch_bytes() {
#if defined(__x86_64__)
  if (__builtin_cpu_is("amdfam19h")) return __builtin_cpu_supports("avx512f") ? 0 : 3 << 10;
#endif
  return 6 << 10;
}

std::string_view simd_target() { return row_kernels().name; }

void use_row_kernels(const RowKernels& kernels) { chosen() = &kernels; }

}  // namespace moegraph::detail
