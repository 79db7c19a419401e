#pragma once

// The kernels that rank a row of experts.

#include "moegraph/rows.h"
#include "simd/lanes.h"

namespace moegraph::detail::simd {
namespace {

HWY_INLINE Words key_of(Floats x) {
  const auto bits = hn::BitCast(kI, capped(x) + splat(0));
  const auto flip = hn::BitCast(kU, hn::BroadcastSignBit(bits)) | hn::Set(kU, kKeySign);
  return hn::IfThenElse(hn::RebindMask(kU, is_number(x)), hn::BitCast(kU, bits) ^ flip,
                        hn::Set(kU, kNanKey));
}

inline void keys(const float* values, int size, Key* out) {
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) hn::StoreU(key_of(load(values + i)), kU, out + i);
  if (end < size) kTail.keys(values + end, size - end, out + end);
}

inline void biased_keys(const float* logits, const float* biased_scores, int size, Key* out) {
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) {
    const Floats logit = load(logits + i);
    const Floats score = load(biased_scores + i);
    const auto stays_down = hn::AndNot(logit > splat(-kInfinity), is_number(score));
    hn::StoreU(key_of(hn::IfThenElse(stays_down, logit, score)), kU, out + i);
  }
  if (end < size) kTail.biased_keys(logits + end, biased_scores + end, size - end, out + end);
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
  if (kLanes > 8) merge(hn::Reverse(kU, first), hn::Reverse(kU, second));
  if (kLanes > 4) merge(hn::SwapAdjacentBlocks(first), hn::SwapAdjacentBlocks(second));
  merge(hn::Shuffle1032(first), hn::Shuffle1032(second));
  merge(hn::Shuffle2301(first), hn::Shuffle2301(second));
  return {hn::GetLane(first), hn::GetLane(second)};
}

// For each of a few keys, how many are ahead of it. Counting needs no branch, as sorting would.
template <int kSize, bool kEarlierWinsTies>
HWY_INLINE void count_ahead(const Array<Words, kSize / kLanes>& keys,
                            Array<Ints, kSize / kLanes>& ahead) {
  Array<std::int32_t, kSize> signed_keys;
  for (int i = 0; i < kSize; i += kLanes) {
    hn::StoreU(hn::BitCast(kI, keys[i / kLanes] ^ hn::Set(kU, kKeySign)), kI, signed_keys + i);
    ahead[i / kLanes] = hn::Zero(kI);
  }
  HWY_UNROLL(32)
  for (int other = 0; other < kSize; ++other) {
    for (int i = 0; i < kSize; i += kLanes) {
      Ints rival = hn::Set(kI, signed_keys[other]);
      // To win a tie it counts as one more. No key is the largest integer.
      if (kEarlierWinsTies && other < i + kLanes) {
        rival -= hn::VecFromMask(kI, hn::Set(kI, other - i) < hn::Iota(kI, 0));
      }
      ahead[i / kLanes] -= hn::VecFromMask(kI, rival > hn::LoadU(kI, signed_keys + i));
    }
  }
}

// The k-th best of the maxima of interleaved groups: k keys reach it, and seldom many more.
template <int kGroups>
HWY_INLINE Words bound_of(const Key* keys, int size, int k) {
  constexpr int kCount = kGroups / kLanes;
  Array<Words, kCount> maxima;
  for (int at = 0; at < kGroups; at += kLanes) maxima[at / kLanes] = load(keys + at);
  for (int i = kGroups; i + kGroups <= size; i += kGroups) {
    for (int at = 0; at < kGroups; at += kLanes) {
      maxima[at / kLanes] = hn::Max(maxima[at / kLanes], load(keys + i + at));
    }
  }
  Array<Ints, kCount> ahead;
  count_ahead<kGroups, false>(maxima, ahead);
  Words bound = hn::Set(kU, ~Key{0});
  for (int i = 0; i < kCount; ++i) {
    const Ints behind = hn::VecFromMask(kI, ahead[i] > hn::Set(kI, k - 1));
    bound = hn::Min(bound, maxima[i] | hn::BitCast(kU, behind));
  }
  return hn::MinOfLanes(kU, bound);
}

// Writes the indices of the keys that reach `bound`, and returns their number.
HWY_INLINE int find_keys(const Key* keys, int size, Words bound, int* indices) {
  const int end = whole_vectors(size);
  std::size_t count = 0;
  Ints first = hn::Zero(kI);
  HWY_UNROLL(4)
  for (int i = 0; i < end; i += kLanes) {
    const Choice reach = hn::RebindMask(kF, hn::Min(load(keys + i), bound) == bound);
    hn::StoreU(first + packed_lanes(reach), kI, indices + count);
    count += hn::CountTrue(kF, reach);
    first += hn::Set(kI, kLanes);
  }
  for (int i = end; i < size; ++i) {
    indices[count] = i;
    count += keys[i] >= hn::GetLane(bound) ? 1 : 0;
  }
  return static_cast<int>(count);
}

// `indices` names `count` keys in ascending order, and has room for kSize more.
template <int kSize>
HWY_INLINE void top_among(const Key* keys, int* indices, int count, int k, int* picks) {
  Array<Words, kSize / kLanes> chosen;
  for (int i = 0; i < kSize; i += kLanes) hn::StoreU(hn::Zero(kI), kI, indices + count + i);
  for (int i = 0; i < kSize; i += kLanes) {
    const Words gathered = gather(keys, indices + i);
    const auto live = hn::Iota(kI, i) < hn::Set(kI, count);
    chosen[i / kLanes] = hn::IfThenElseZero(hn::RebindMask(kU, live), gathered);
  }
  Array<Ints, kSize / kLanes> ahead;
  count_ahead<kSize, true>(chosen, ahead);
  Array<int, kSize> places;
  for (int i = 0; i < kSize; i += kLanes) hn::StoreU(ahead[i / kLanes], kI, places + i);
  Array<int, kSize> sorted;
  for (int i = 0; i < kSize; ++i) sorted[places[i]] = indices[i];
  for (int pick = 0; pick < kSize && pick < k; ++pick) picks[pick] = sorted[pick];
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
  constexpr int kFewest = HWY_MAX(kLanes, 8);
  constexpr int kFew = 16;
  constexpr int kMost = 32;
  if (k > kFew && size > kMost) return top_one_by_one(keys, size, k, picks);
  Words bound = hn::Set(kU, kNoKey);
  if (size > kFew && k <= kFew / 2) {
    bound = bound_of<kFew>(keys, size, k);
  } else if (size > kMost) {
    bound = bound_of<kMost>(keys, size, k);
  }
  Array<int, kMaxExperts + kSpill> indices;
  const int count = find_keys(keys, size, bound, indices);
  if (size <= kFewest) return top_among<kFewest>(keys, indices, count, k, picks);
  if (count <= kFew) return top_among<kFew>(keys, indices, count, k, picks);
  if (count <= kMost) return top_among<kMost>(keys, indices, count, k, picks);
  top_one_by_one(keys, size, k, picks);
}

}  // namespace
}  // namespace moegraph::detail::simd
