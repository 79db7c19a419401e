#pragma once

// The kernels that rank a row of experts.

#include "moegraph/rows.h"
#include "simd/avx2_lanes.h"

namespace moegraph::detail::avx2 {

inline void keys(const float* values, int size, Key* out) {
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) {
    const Floats x = load(values + i);
    const auto bits = hn::BitCast(kI, capped(x) + splat(0));
    const auto flip = hn::BitCast(kU, hn::BroadcastSignBit(bits)) | hn::Set(kU, kKeySign);
    const auto number = hn::RebindMask(kU, x == x);  // NOLINT(misc-redundant-expression)
    hn::StoreU(hn::IfThenElse(number, hn::BitCast(kU, bits) ^ flip, hn::Set(kU, kNanKey)), kU,
               out + i);
  }
  if (end < size) kTail.keys(values + end, size - end, out + end);
}

inline TwoKeys best_two(const Key* keys, int size) {
  if (size % kLanes != 0) return kTail.best_two(keys, size);
  Words first = hn::Set(kU, kNoKey);
  Words second = first;
  const auto merge = [&](Words other_first, Words other_second) {
    second = hn::Max(hn::Min(first, other_first), hn::Max(second, other_second));
    first = hn::Max(first, other_first);
  };
  for (int i = 0; i < size; i += kLanes) merge(load(keys + i), second);
  merge(hn::SwapAdjacentBlocks(first), hn::SwapAdjacentBlocks(second));
  merge(hn::Shuffle1032(first), hn::Shuffle1032(second));
  merge(hn::Shuffle2301(first), hn::Shuffle2301(second));
  return {hn::GetLane(first), hn::GetLane(second)};
}

// The positions of a few keys, best first. Each counts those ahead of it, so nothing branches.
template <int kSize>
HWY_INLINE void order(const Key* keys, int* positions) {
  Array<std::int32_t, kSize> signed_keys;
  for (int i = 0; i < kSize; i += kLanes) {
    hn::StoreU(hn::BitCast(kI, load(keys + i) ^ hn::Set(kU, kKeySign)), kI, signed_keys + i);
  }
  Array<std::int32_t, kSize> places;
  for (int i = 0; i < kSize; i += kLanes) {
    const Ints own = hn::LoadU(kI, signed_keys + i);
    Ints ahead = hn::Zero(kI);
    HWY_UNROLL(16)
    for (int other = 0; other < kSize; ++other) {
      // An earlier key wins ties, so it counts as one more. No key is the largest integer.
      const Ints earlier = hn::VecFromMask(kI, hn::Set(kI, other - i) < hn::Iota(kI, 0));
      ahead -= hn::VecFromMask(kI, hn::Set(kI, signed_keys[other]) - earlier > own);
    }
    hn::StoreU(ahead, kI, places + i);
  }
  for (int i = 0; i < kSize; ++i) positions[places[i]] = i;
}

// The k-th best of the maxima of interleaved groups: at least k keys reach it, and seldom many
// more.
template <int kGroups>
HWY_INLINE Key bound_of(const Key* keys, int size, int k) {
  Array<Key, kGroups> maxima;
  for (int group = 0; group < kGroups; group += kLanes) {
    Words best = load(keys + group);
    for (int i = group + kGroups; i + kLanes <= size; i += kGroups) {
      best = hn::Max(best, load(keys + i));
    }
    hn::StoreU(best, kU, maxima + group);
  }
  Array<int, kGroups> positions;
  order<kGroups>(maxima, positions);
  return maxima[positions[k - 1]];
}

// `indices` names `count` keys in ascending order.
template <int kSize>
HWY_INLINE void top_among(const Key* keys, const int* indices, int count, int k, int* picks) {
  Array<Key, kSize> chosen;
  for (int i = 0; i < kSize; i += kLanes) {
    const auto live = hn::FirstN(kI, HWY_MAX(count - i, 0));
    const Ints at = hn::IfThenElseZero(live, hn::LoadU(kI, indices + i));
    hn::StoreU(hn::IfThenElseZero(hn::RebindMask(kU, live), hn::GatherIndex(kU, keys, at)), kU,
               chosen + i);
  }
  Array<int, kSize> positions;
  order<kSize>(chosen, positions);
  for (int pick = 0; pick < k; ++pick) picks[pick] = indices[positions[pick]];
}

// For many picks, or many ties.
inline void top_one_by_one(Key* keys, int size, int k, int* picks) {
  const int last = size - kLanes;  // this vector may overlap the one before, which does no harm
  for (int pick = 0; pick < k; ++pick) {
    Words best = load(keys + last);
    for (int i = 0; i < last; i += kLanes) best = hn::Max(best, load(keys + i));
    best = hn::MaxOfLanes(kU, best);
    int start = 0;
    while (start < last && hn::AllFalse(kU, load(keys + start) == best)) start += kLanes;
    start = HWY_MIN(start, last);
    picks[pick] = start + static_cast<int>(hn::FindFirstTrue(kU, load(keys + start) == best));
    keys[picks[pick]] = kNoKey;
  }
}

inline void top(Key* keys, int size, int k, int* picks) {
  constexpr int kFew = 16;
  constexpr int kMost = 32;
  if (k > kFew && size > kMost) return top_one_by_one(keys, size, k, picks);
  Key bound = kNoKey;
  if (size > kFew && k <= kFew / 2) {
    bound = bound_of<kFew>(keys, size, k);
  } else if (size > kMost) {
    bound = bound_of<kMost>(keys, size, k);
  }

  Array<int, kMaxExperts + kSpill> indices;
  for (int i = 0; i < kMost; i += kLanes) hn::StoreU(hn::Zero(kI), kI, indices + i);
  const int end = whole_vectors(size);
  int count = 0;
  Ints first = hn::Zero(kI);
  for (int i = 0; i < end; i += kLanes, first += hn::Set(kI, kLanes)) {
    const Words x = load(keys + i);
    const unsigned set = lanes_set(kU, hn::Max(x, hn::Set(kU, bound)) == x);
    hn::StoreU(first + packed_lanes(set), kI, indices + count);
    count += __builtin_popcount(set);
  }
  for (int i = end; i < size; ++i) {
    indices[count] = i;
    count += keys[i] >= bound ? 1 : 0;
  }

  if (size <= kLanes) return top_among<kLanes>(keys, indices, count, k, picks);
  if (count <= kFew) return top_among<kFew>(keys, indices, count, k, picks);
  if (count <= kMost) return top_among<kMost>(keys, indices, count, k, picks);
  top_one_by_one(keys, size, k, picks);
}

}  // namespace moegraph::detail::avx2
