#pragma once

// Quickselect on values alone. Which of several equal values comes first is left to the caller.

#include <algorithm>
#include <cstdint>
#include <random>
#include <span>

#include "simd/row_kernels.h"

namespace moegraph::detail {

// All that lies above `value`, and the first `ties` of what equals it.
struct Cut {
  float value;
  int ties;
};

// The fewest of the best `values` that amount to `needed`, which is from 1 to the amount of all.
// `measure` gives the amount of a span. Spoils `values`; `spare` has room for them and kSpill more.
template <class Measure>
Cut find_cut(std::span<float> values, float* spare, std::uint64_t needed, const Measure& measure) {
  const RowKernels& simd = row_kernels();
  std::minstd_rand random;  // NOLINT(cert-msc*): pivots decide the time taken, never the result
  const auto any = [&] { return values[random() * values.size() >> 31]; };
  while (true) {
    const auto [low, high] = std::minmax({any(), any()});
    const float pivot = std::max(low, std::min(high, any()));
    const auto size = static_cast<int>(values.size());
    const Sides sides = simd.partition(values.data(), size, pivot, spare);
    const std::span<float> above(spare, sides.above);
    const std::uint64_t ahead = measure(above);
    if (ahead >= needed) {
      spare = values.data();
      values = above;
      continue;
    }
    needed -= ahead;
    const std::uint64_t each = measure(std::span(&pivot, 1));
    const std::uint64_t tied = each * (size - sides.above - sides.below);
    if (tied >= needed) return {pivot, static_cast<int>(ceil_div(needed, each))};
    needed -= tied;
    values = values.first(sides.below);
  }
}

}  // namespace moegraph::detail
