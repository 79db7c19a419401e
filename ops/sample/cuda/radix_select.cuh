#pragma once

#include <array>
#include <cstdint>

#include "sample/cuda/tiles.cuh"
#include "sample/plan.h"

namespace moegraph::detail {

// Sums of weights by one digit of the rank, best digit first.
struct RadixHistogram {
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;

  // In halves, since shared memory adds 32 bits natively and 64 by a contended loop.
  std::array<unsigned, kBins> low, high;
  std::array<std::uint64_t, kSampleMaxWarps> scan;
  std::uint64_t crossing_digit, still_needed;

  MOEGRAPH_DEVICE void clear() {
    MOEGRAPH_NO_UNROLL
    for (int bin = thread_id(); bin < kBins; bin += block_size()) low[bin] = high[bin] = 0;
    __syncthreads();
  }

  MOEGRAPH_DEVICE void add(int bin, std::uint64_t weight) {
    const auto part = static_cast<unsigned>(weight);
    const unsigned carry = atomicAdd(&low[bin], part) + part < part ? 1 : 0;
    const unsigned rest = static_cast<unsigned>(weight >> 32) + carry;
    if (rest != 0) atomicAdd(&high[bin], rest);
  }

  MOEGRAPH_DEVICE std::uint64_t over(Cluster cluster, int bin) {
    std::uint64_t sum = 0;
    MOEGRAPH_NO_UNROLL
    for (int block = 0; block < cluster.size; ++block) {
      const RadixHistogram& theirs = *cluster.peer(this, block);
      sum += std::uint64_t{theirs.high[bin]} << 32 | theirs.low[bin];
    }
    return sum;
  }
};

// The first rank at which the weights, from the best token on, sum to `needed`; `last` if its
// prefix weighs less. Five passes, whatever the logits are.
template <class Weight>
MOEGRAPH_DEVICE Rank radix_select(Cluster cluster, const Tiles& tiles, RadixHistogram& histogram,
                                  Rank last, std::uint64_t needed, const Weight& weight_of) {
  constexpr int kBits = RadixHistogram::kDigitBits;
  constexpr int kBins = RadixHistogram::kBins;
  const int share = ceil_div(kBins, block_size());
  const int begin = thread_id() * share;
  const int end = std::min(begin + share, int{kBins});

  Rank found = 0;  // the digits so far
  MOEGRAPH_NO_UNROLL
  for (int shift = (kRankBits - 1) / kBits * kBits; shift >= 0; shift -= kBits) {
    histogram.clear();
    tiles.for_each_in(Prefix(std::max(last, found << (shift + kBits))),
                      [&](int token, float logit) {
                        const Rank digits = rank_of(key_of(logit), token) >> shift;
                        if (digits >> kBits == found)
                          histogram.add(static_cast<int>(~digits % kBins), weight_of(logit));
                      });
    cluster.sync();

    if (thread_id() == 0) histogram.still_needed = 0;
    std::uint64_t own = 0;
    MOEGRAPH_NO_UNROLL
    for (int bin = begin; bin < end; ++bin) own += histogram.over(cluster, bin);
    std::uint64_t ahead = block_exclusive_sum(own, histogram.scan.data()).before;
    MOEGRAPH_NO_UNROLL
    for (int bin = begin; ahead < needed && needed - ahead <= own; ++bin) {
      histogram.crossing_digit = static_cast<std::uint64_t>(kBins - 1 - bin);
      histogram.still_needed = needed - ahead;
      const std::uint64_t weight = histogram.over(cluster, bin);
      ahead += weight;
      own -= weight;
    }
    cluster.sync();  // each block found the same crossing, and none reads the others any more
    if (histogram.still_needed == 0) return last;
    found = found << kBits | histogram.crossing_digit;
    needed = histogram.still_needed;
  }
  return found;
}

}  // namespace moegraph::detail
