#pragma once

// The k best tokens of a usual row, from the table of tiles and about k tiles. Each block of a
// cluster finds them for itself.

#include <algorithm>
#include <cstdint>

#include "sample/cuda/histogram.cuh"
#include "sample/cuda/select.cuh"
#include "sample/cuda/tiles.cuh"

namespace moegraph::detail {

// The bins are of 1 + the depth of a tile's peak below the row's: 128 for each octave. The last 32
// counts are those of groups of 32 bins. The histogram must be clear.
MOEGRAPH_DEVICE TileBound bound_by_tiles(int tiles, float peak, unsigned k) {
  constexpr int kShift = 16;
  constexpr std::uint32_t kFirstBin = 0x3F800000U >> kShift;
  constexpr unsigned kGroupsAt = kBins - kWarpSize;
  std::uint32_t* counts = shared().counts.data();
  for_each_entry(tiles, [&](int tile) {
    const std::uint32_t bin =
        (bits_of(peak - value_of(tile_table()[tile].peak) + 1.0F) >> kShift) - kFirstBin;
    if (bin >= kGroupsAt) return;
    atomicAdd(&counts[bin], 1U);
    atomicAdd(&counts[kGroupsAt + bin / kWarpSize], 1U);
  });
  __syncthreads();
  if (uniform(warp_id()) == searching_warp()) {
    TileBound bound{-kLargest, 0};
    std::uint32_t ahead = 0;
    unsigned bin = kWarpSize * crossing_lane(counts[kGroupsAt + lane_id()], k, ahead);
    if (bin < kGroupsAt) {
      bin += crossing_lane(counts[bin + lane_id()], k, ahead);
      // A little below the bin's edge, to make up for the roundings in the depths.
      const float depth = float_of((kFirstBin + bin + 1) << kShift) * (1.0F + 0x1p-20F) - 1.0F;
      bound = {fmaxf(peak - depth, -kLargest), static_cast<int>(ahead + counts[bin])};
    }
    if (lane_id() == 0) shared().tile_bound = bound;
  }
  __syncthreads();
  return shared().tile_bound;
}

// Collects the ranks of the tokens that reach `bound` in shared().gathered, and returns how many
// there are. If they are more than the block's threads, the list is of no use.
MOEGRAPH_DEVICE int gather_best(const Logits& logits, float bound) {
  for_each_run_reaching(logits, {kAlone}, bound, [&](int token) {
    const unsigned slot = take_slot(shared().counters.noted_size);
    if (slot < kSampleMaxThreads) shared().noted_runs[slot] = token;
  });
  __syncthreads();
  const auto runs = static_cast<int>(shared().counters.noted_size);
  if (runs > block_size()) return runs;
  MOEGRAPH_NO_UNROLL
  for (int run = thread_id() / kRunSize; run < runs; run += block_size() / kRunSize) {
    const int token = shared().noted_runs[run] + lane_id() % kRunSize;
    const float logit = token < logits.size() ? logits.at(token) : -kInfinity;
    if (logit < bound) continue;
    const unsigned slot = take_slot(shared().counters.best_size);
    if (slot < kSampleMaxThreads) shared().gathered[slot] = rank_of(key_of_finite(logit), token);
  }
  __syncthreads();
  return static_cast<int>(shared().counters.best_size);
}

// The k-th finite rank. No token ranks above `top`.
MOEGRAPH_DEVICE Rank cut_by_count(const Logits& logits, Cluster cluster, Rank top, int k,
                                  TileBound guess) {
  return uniform(select_rank<false>(logits, cluster, {}, {kLastFinite, top},
                                    rank_of(key_of_finite(guess.value), kLastIndex), k));
}

// Puts the k best ranks in shared().sorted, and returns how many there are. Ties can put more
// above the bound than there are threads; then the exact cut is found first.
MOEGRAPH_DEVICE int sort_best(const Logits& logits, Cluster cluster, int tiles, Rank top, int k) {
  const TileBound bound = bound_by_tiles(tiles, value_of(key_in(top)), std::min(k, tiles));
  int size = block_size() + 1;
  if (k <= tiles && bound.tiles <= 2 * k + kWarpSize) size = gather_best(logits, bound.value);
  if (size > block_size()) {
    const Rank last = cut_by_count(logits, cluster, top, k, bound);
    cluster.sync();
    size = uniform(gather_window(logits, cluster, {last, top}));
    reconverge();
  }
  sort_gathered(size);
  return std::min(size, k);
}

// The same after the draw, which may have used the histogram and the lists.
MOEGRAPH_OUT_OF_LINE static int sort_best_again(Logits logits, Cluster cluster, Rank top, int k) {
  __syncthreads();
  clear_histogram<false>();
  if (thread_id() == 0) shared().counters.noted_size = shared().counters.best_size = 0;
  __syncthreads();
  return sort_best(logits, cluster, logits.tiles(), top, k);
}

}  // namespace moegraph::detail
