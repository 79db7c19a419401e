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

// Sorts them into shared().sorted. A rank's place is the count of better ones, and up to eight
// lanes share that count.
MOEGRAPH_DEVICE void sort_gathered(int size) {
  const int log_lanes = 8 * size <= block_size()   ? 3
                        : 4 * size <= block_size() ? 2
                        : 2 * size <= block_size() ? 1
                                                   : 0;
  if (uniform(warp_id()) * kWarpSize < size << log_lanes) {
    const int entry = thread_id() >> log_lanes;
    const int lanes = 1 << log_lanes;
    const Rank rank = shared().gathered[std::min(entry, size - 1)];
    int place = 0;
    MOEGRAPH_UNROLL_BY(4)
    for (int i = thread_id() & (lanes - 1); i < size; i += lanes)
      place += shared().gathered[i] > rank ? 1 : 0;
    MOEGRAPH_UNROLL
    for (int step = 1; step < 8; step *= 2) {
      const int other = __shfl_xor_sync(kFullWarp, place, step);
      if (step < lanes) place += other;
    }
    if (entry < size && (thread_id() & (lanes - 1)) == 0) shared().sorted[place] = rank;
  }
  __syncthreads();
}

// A token of the sorted list, or zeros.
struct ListEntry {
  Rank rank = 0;
  Mass mass = 0;
  Mass ahead = 0;
};

// Thread i gets the i-th of the first `size`. A block barrier must come before the next reduction.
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
    if (lane_id() == kWarpSize - 1) shared().of_warps[0][warp] = through;
    own.ahead = through - own.mass;
  }
  __syncthreads();
  if (has_entries && warp > 0)
    own.ahead +=
        warp_sum<kPeakMassBits + 6>(lane_id() < warp ? shared().of_warps[0][lane_id()] : 0);
  return own;
}

}  // namespace moegraph::detail
