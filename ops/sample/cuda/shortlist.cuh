#pragma once

#include <array>

#include "sample/cuda/masses.cuh"
#include "sample/cuda/row_threads.cuh"

namespace moegraph::detail {

// Tokens gathered in the first block's shared memory. They arrive in any order, and nothing that is
// computed from them depends on it.
struct Gathered {
  std::array<Rank, kSampleMaxThreads> ranks;
  // One for each attempt, so that none is cleared while in use: two for the draw, and two for
  // its log-probability.
  std::array<int, 4> sizes;
};

// The k best of the gathered tokens, one a thread. Each block of a cluster works on a copy of its
// own, since its barriers are much cheaper than the cluster's.
class DeviceShortlist {
 public:
  struct alignas(16) Entry {
    Rank rank;
    Mass mass;
  };
  struct Shared {
    std::array<Entry, kSampleMaxThreads> entries;
    RowThreads::Shared block;
  };

  // The first `size` threads each bring a rank.
  MOEGRAPH_DEVICE DeviceShortlist(Shared& shared, const Softmax& softmax, Rank rank, int size,
                                  int k)
      : block_(Cluster{1}, shared.block) {
    const bool listed = thread_id() < size;
    const Entry own{rank, listed ? softmax.mass_of_capped(value_of(key_in(rank))) : 0};
    shared.entries[thread_id()] = own;
    __syncthreads();
    if (!listed) return;
    int place = 0;
    for (int i = 0; i < size; ++i) {
      const Entry other = shared.entries[i];
      if (other.rank <= rank) continue;
      ++place;
      ahead_ += other.mass;
    }
    if (place < k) own_ = own;
  }

  MOEGRAPH_DEVICE Mass mass(Rank last) { return block_.sum(own_.rank >= last ? own_.mass : 0); }

  MOEGRAPH_DEVICE void keep(Mass needed, Rank last) {
    if (ahead_ >= needed || own_.rank < last) own_ = {};
  }

  MOEGRAPH_DEVICE Rank last() { return ~block_.max(own_.rank != 0 ? ~own_.rank : 0); }

  MOEGRAPH_DEVICE int race(const Noise& noise) {
    return index_in(block_.max(entry_of(noise, Noise::kToken, 0, index_in(own_.rank), own_.mass)));
  }

 private:
  RowThreads block_;
  Entry own_{};  // zeros without an entry
  Mass ahead_ = 0;
};

}  // namespace moegraph::detail
