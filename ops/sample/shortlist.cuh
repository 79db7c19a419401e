#pragma once

#include <array>

#include "sample/crew.cuh"

namespace moegraph::detail {

// Tokens gathered in the first block's shared memory. They arrive in any order, and nothing that is
// computed from them depends on it.
struct Gathered {
  std::array<Rank, kSampleMaxThreads> ranks;
  std::array<Mass, kSampleMaxThreads> masses;
  // One for each attempt, so that none is cleared while in use: two for the draw, and two for
  // its log-probability.
  std::array<int, 4> sizes;
};

// The k best of the gathered tokens, one a thread of the first block.
class DeviceShortlist {
 public:
  MOEGRAPH_DEVICE DeviceShortlist(Crew& crew, const Gathered& gathered, int size, int k)
      : crew_(crew) {
    if (crew.thread() >= size) return;
    const Rank own = gathered.ranks[thread_id()];
    int place = 0;
    for (int other = 0; other < size; ++other) {
      const bool better = gathered.ranks[other] > own;
      place += better ? 1 : 0;
      ahead_ += better ? gathered.masses[other] : 0;
    }
    if (place >= k) return;
    rank_ = own;
    mass_ = gathered.masses[thread_id()];
  }

  MOEGRAPH_DEVICE Mass mass(Rank last) { return crew_.sum(rank_ >= last ? mass_ : 0); }

  MOEGRAPH_DEVICE void keep(Mass needed, Rank last) {
    if (ahead_ >= needed || rank_ < last) rank_ = mass_ = 0;
  }

  MOEGRAPH_DEVICE Rank last() { return ~crew_.max(rank_ != 0 ? ~rank_ : 0); }

  MOEGRAPH_DEVICE int race(const Noise& noise) {
    return index_in(crew_.max(token_entry(0, noise, index_in(rank_), mass_)));
  }

 private:
  Crew& crew_;
  Rank rank_ = 0;  // 0 without an entry
  Mass mass_ = 0;
  Mass ahead_ = 0;
};

}  // namespace moegraph::detail
