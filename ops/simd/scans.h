#pragma once

// The kernels that read a run of values and compare them.

#include "simd/lanes.h"

namespace moegraph::detail::simd {
namespace {

inline void widen(DType dtype, const void* source, int size, float* out) {
  const auto* halves = static_cast<const std::uint16_t*>(source);
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) {
    const auto bits = hn::LoadU(hn::FixedTag<std::uint16_t, kLanes>(), halves + i);
    const Floats wide =
        dtype == DType::kBFloat16
            ? hn::BitCast(kF, hn::ShiftLeft<16>(hn::PromoteTo(kU, bits)))
            : hn::PromoteTo(kF, hn::BitCast(hn::FixedTag<hwy::float16_t, kLanes>(), bits));
    hn::StoreU(wide, kF, out + i);
  }
  if (end < size) kTail.widen(dtype, halves + end, size - end, out + end);
}

inline void narrow(const float* values, int size, DType dtype, void* out) {
  constexpr hn::FixedTag<std::uint16_t, kLanes> kHalves;
  auto* const floats = static_cast<float*>(out);
  auto* const halves = static_cast<std::uint16_t*>(out);
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) {
    const Floats x = hn::IfThenElse(is_number(load(values + i)), load(values + i), splat(kNan));
    if (dtype == DType::kFloat32) {
      hn::StoreU(x, kF, floats + i);
    } else if (dtype == DType::kBFloat16) {
      const Words bits = hn::BitCast(kU, x);
      const Words odd = hn::ShiftRight<16>(bits) & hn::Set(kU, 1);
      const Words rounded = hn::ShiftRight<16>(bits + hn::Set(kU, 0x7FFF) + odd);
      hn::StoreU(hn::DemoteTo(kHalves, hn::BitCast(kI, rounded)), kHalves, halves + i);
    } else {
      const auto rounded = hn::DemoteTo(hn::FixedTag<hwy::float16_t, kLanes>(), x);
      hn::StoreU(hn::BitCast(kHalves, rounded), kHalves, halves + i);
    }
  }
  void* const rest = dtype == DType::kFloat32 ? static_cast<void*>(floats + end) : halves + end;
  if (end < size) kTail.narrow(values + end, size - end, dtype, rest);
}

inline Summary summarize(const float* values, int size) {
  Floats even = splat(-kInfinity);
  Floats odd = even;
  Choice nans = hn::FirstN(kF, 0);
  const auto add = [&](Floats a, Floats b) {
    nans = hn::Or(nans, either_is_nan(a, b));
    even = larger(even, a);
    odd = larger(odd, b);
  };
  int i = 0;
  HWY_UNROLL(4)
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) add(load(values + i), load(values + i + kLanes));
  for (; i + kLanes <= size; i += kLanes) add(load(values + i), odd);
  if (i < size) add(load_tail(values + i, size - i), odd);
  return {hn::GetLane(hn::MaxOfLanes(kF, hn::Max(even, odd))), !hn::AllFalse(kF, nans)};
}

inline int find(const float* values, int size, float floor, int* indices) {
  constexpr int kStep = 64;  // one branch for so many values
  int count = 0;
  int i = 0;
  for (; i + kStep <= size; i += kStep) {
    std::uint64_t hits = 0;
    for (int at = 0; at < kStep; at += kLanes) {
      hits |= std::uint64_t{lanes_set(load(values + i + at) >= splat(floor))} << at;
    }
    for (; hits != 0; hits &= hits - 1) indices[count++] = i + __builtin_ctzll(hits);
  }
  for (; i < size; ++i) {
    if (values[i] >= floor) indices[count++] = i;
  }
  return count;
}

inline int keep(const float* values, int size, float floor, float* out) {
  const int end = whole_vectors(size);
  int count = 0;
  for (int i = 0; i < end; i += kLanes) {
    const Floats x = load(values + i);
    count += append(capped(x), x >= splat(floor), out + count);
  }
  return end < size ? count + kTail.keep(values + end, size - end, floor, out + count) : count;
}

inline void cut_off(const float* values, int size, float floor, float* out) {
  transform(values, size, out,
            [=](Floats x) { return hn::IfThenElse(x >= splat(floor), x, splat(-kInfinity)); });
}

inline Sides partition(float* values, int size, float pivot, float* above) {
  const int end = whole_vectors(size);
  Sides sides{};
  for (int i = 0; i < end; i += kLanes) {
    const Floats x = load(values + i);
    sides.above += append(x, x > splat(pivot), above + sides.above);
    sides.below += append(x, x < splat(pivot), values + sides.below);
  }
  for (int i = end; i < size; ++i) {
    const float x = above[sides.above] = values[sides.below] = values[i];
    sides.above += x > pivot ? 1 : 0;
    sides.below += x < pivot ? 1 : 0;
  }
  return sides;
}

}  // namespace
}  // namespace moegraph::detail::simd
