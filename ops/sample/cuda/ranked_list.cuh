#pragma once

#include <algorithm>
#include <cstdint>

#include "sample/cuda/tiles.cuh"

namespace moegraph::detail {

// Collects the ranks of the window's tokens, no more than a block has threads, in shared().gathered
// of each block. Returns how many there are. They arrive in any order, and nothing that is computed
// from them depends on it. A cluster barrier must come before each call.
MOEGRAPH_OUT_OF_LINE static int gather_window(Logits logits, Cluster cluster, Window window) {
  SampleShared& collector = *cluster.peer(&shared(), 0);
  for_each_token<2>(logits, cluster, window, [&](Rank rank, float /*logit*/) {
    collector.gathered[take_slot(collector.counters.gathered_size)] = rank;
  });
  cluster.sync();
  const auto size = static_cast<int>(collector.counters.gathered_size);
  if (cluster.rank() != 0 && thread_id() < size)
    shared().gathered[thread_id()] = collector.gathered[thread_id()];
  cluster.sync();
  if (thread_id() == 0) shared().counters.gathered_size = 0;
  return size;
}

// Sorts them into shared().sorted. A rank's place is the count of better ones, which eight lanes
// share.
MOEGRAPH_DEVICE void sort_gathered(int size) {
  constexpr int kLanes = 8;
  constexpr int kAtOnce = 8;  // ranks that a lane compares
  static_assert(kSampleMaxThreads % (kLanes * kAtOnce) == 0, "it reads past `size`");
  constexpr int kOfAWarp = kWarpSize / kLanes;
  const int lane = lane_id() % kLanes;
  MOEGRAPH_NO_UNROLL
  for (int first = uniform(warp_id()) * kOfAWarp; first < size; first += block_warps() * kOfAWarp) {
    const int entry = first + lane_id() / kLanes;
    const Rank rank = shared().gathered[entry];
    const Rank* others = &shared().gathered[lane];
    unsigned place = 0;
    MOEGRAPH_NO_UNROLL
    for (int left = size; left > 0; left -= kLanes * kAtOnce, others += kLanes * kAtOnce) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < kLanes * kAtOnce; i += kLanes) {
        const auto is_better = static_cast<unsigned>((rank - others[i]) >> 63);
        if (i < left - lane) place += is_better;
      }
    }
    MOEGRAPH_UNROLL
    for (int step = 1; step < kLanes; step *= 2) place += __shfl_xor_sync(kFullWarp, place, step);
    if (entry < size && lane == 0) shared().sorted[place] = rank;
  }
  __syncthreads();
}

// A token of the sorted list, or zeros.
struct ListEntry {
  Rank rank = 0;
  Mass mass = 0;
  Mass ahead = 0;
};

// Of the tokens that weigh_sorted() gave to the warps of the first `threads`.
MOEGRAPH_DEVICE Mass mass_of_list_warps(int threads) {
  return warp_sum<kPeakMassBits + 6>(
      lane_id() * kWarpSize < threads ? shared().of_list_warps[lane_id()] : 0);
}

// Thread i gets the i-th of the first `size`. A block barrier must come before the next call.
MOEGRAPH_DEVICE ListEntry weigh_sorted(const Softmax& softmax, int size) {
  const int warp = uniform(warp_id());
  const bool has_entries = warp * kWarpSize < size;
  ListEntry own;
  if (has_entries) {
    if (thread_id() < size) {
      own.rank = shared().sorted[thread_id()];
      own.mass = softmax.mass_of_capped(value_of(key_in(own.rank)));
    }
    const Mass through = warp_inclusive_sum(own.mass);
    if (lane_id() == kWarpSize - 1) shared().of_list_warps[warp] = through;
    own.ahead = through - own.mass;
  }
  __syncthreads();
  if (has_entries && warp > 0) own.ahead += mass_of_list_warps(warp * kWarpSize);
  return own;
}

}  // namespace moegraph::detail
