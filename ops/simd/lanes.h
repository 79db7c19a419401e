#pragma once

// What the vector kernels share.

#include "simd/primitives.h"

namespace moegraph::detail::simd {
namespace {

inline constexpr const RowKernels& kTail = kPortableKernels;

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

// Writes a whole vector that starts with the chosen lanes, and returns their number.
HWY_INLINE int append(Floats x, Choice chosen, float* out) {
  hn::StoreU(hn::TableLookupLanes(x, hn::IndicesFromVec(kF, packed_lanes(chosen))), kF, out);
  return static_cast<int>(hn::CountTrue(kF, chosen));
}

}  // namespace
}  // namespace moegraph::detail::simd
