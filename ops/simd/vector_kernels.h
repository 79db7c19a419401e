#pragma once

#include "simd/arithmetic.h"
#include "simd/noise.h"
#include "simd/products.h"
#include "simd/ranking.h"
#include "simd/scans.h"

namespace moegraph::detail::simd {
namespace {

constexpr RowKernels kernels_named(const char* name) {
  return {
      .name = name,
      .widen = widen,
      .narrow = narrow,
      .summarize = summarize,
      .mass = mass,
      .softmax = softmax,
      .sigmoid = sigmoid,
      .sqrt_softplus = sqrt_softplus,
      .accumulate = accumulate,
      .multiply_add = multiply_add,
      .add_rows = add_rows,
      .multiply = multiply,
      .find = find,
      .keep = keep,
      .partition = partition,
      .cut_off = cut_off,
      .noise = noise,
      .keys = keys,
      .biased_keys = biased_keys,
      .best_two = best_two,
      .top = top,
  };
}

}  // namespace
}  // namespace moegraph::detail::simd
