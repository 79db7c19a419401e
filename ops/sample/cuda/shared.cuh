#pragma once

// A block's shared memory.

#include <array>
#include <cstdint>

#include "moegraph/detail/simt.cuh"
#include "sample/plan.h"
#include "sample/settings.h"

namespace moegraph::detail {

// What the first pass finds in a tile. Each block of a cluster has this of all the row's tiles.
struct alignas(8) TileEntry {
  Key peak;
  std::uint32_t weight;  // see TileWeigher
};

inline constexpr int kBins = kWarpSize * kWarpSize;

// The bin in which a running sum first reaches what is needed.
struct Crossing {
  int bin;    // kBins if it never does
  int count;  // of that bin
  std::uint64_t ahead;
};

struct alignas(8) TileBound {
  float value;  // the peaks of k tiles reach it, unless it is -kLargest
  int tiles;    // about how many do
};

// See quick_race.cuh.
inline constexpr int kHeatsOfARace = 8;
struct alignas(16) Heat {
  std::uint32_t best, rival, tag;
};

// They start at 0.
struct alignas(16) Counters {
  std::array<std::uint32_t, kRaces> ahead;
  std::uint32_t ahead_of_first;
  unsigned low_bits_of_best;  // of its rank
  unsigned listed_size, noted_size, best_size, gathered_size;
};

inline constexpr int kEditBuckets = 1024;

struct SampleShared {
  RowSettings settings;
  Counters counters;
  Rank weighed_last;  // of the prefix whose weights the table holds, or 0

  // Of each warp's tiles in the first pass, for all warps of the cluster.
  alignas(16) std::array<Key, kMaxClusterSize * kSampleMaxWarps> warp_peaks;

  // For reductions.
  std::array<Mass, kSampleMaxWarps> of_list_warps;
  std::array<std::array<std::uint64_t, kSampleMaxWarps>, kRaces> of_warps;
  std::array<std::uint64_t, kMaxClusterSize> of_blocks;

  std::array<std::array<Heat, kHeatsOfARace>, kRaces> heats;

  // A histogram. Masses are in halves: shared memory adds 32 bits natively, and 64 by a loop.
  alignas(16) std::array<std::uint32_t, kBins> low_masses, high_masses;
  alignas(16) std::array<std::uint32_t, kBins + 1> counts;  // the last is never read
  std::array<std::uint64_t, kWarpSize> of_bin_groups;
  Crossing crossing;
  TileBound tile_bound;

  // A list of tokens.
  std::array<int, kSampleMaxThreads> noted_runs;
  std::array<Rank, kSampleMaxThreads> gathered, sorted;
  std::array<float, kMaxShortlist> speeds;

  // See edits.cuh.
  alignas(16) std::array<unsigned, kEditBuckets> edit_buckets;
  int edits_offset, edit_count;
};

MOEGRAPH_DEVICE SampleShared& shared() { return *reinterpret_cast<SampleShared*>(shared_memory()); }

// The table of tiles follows, then a list of those that a pass is to read, then the edits.
MOEGRAPH_DEVICE TileEntry* tile_table(SampleShared& of_block = shared()) {
  return reinterpret_cast<TileEntry*>(reinterpret_cast<std::byte*>(&of_block) + kSampleSharedBytes);
}
MOEGRAPH_DEVICE std::uint16_t* listed_tiles(int tiles) {
  return reinterpret_cast<std::uint16_t*>(tile_table() + tiles);
}

static_assert(sizeof(SampleShared) <= kSampleSharedBytes);
static_assert(sizeof(TileEntry) + sizeof(std::uint16_t) == kSharedBytesPerTile);

// Every thread of the block gets `over_warp`, a maximum or a sum, of each value over all of them.
template <class T, std::size_t N, class OverWarp>
MOEGRAPH_DEVICE std::array<T, N> over_block(std::array<T, N> values, const OverWarp& over_warp) {
  MOEGRAPH_UNROLL
  for (std::size_t i = 0; i < N; ++i) {
    const T of_warp = over_warp(values[i]);
    if (lane_id() == 0) shared().of_warps[i][warp_id()] = of_warp;
  }
  __syncthreads();
  MOEGRAPH_UNROLL
  for (std::size_t i = 0; i < N; ++i) {
    values[i] =
        over_warp(lane_id() < block_warps() ? static_cast<T>(shared().of_warps[i][lane_id()]) : 0);
  }
  __syncthreads();
  return values;
}

template <class T, std::size_t N>
MOEGRAPH_DEVICE std::array<T, N> block_max(std::array<T, N> values) {
  return over_block(values, [](T value) { return warp_max(value); });
}
template <class T>
MOEGRAPH_DEVICE T block_max(T value) {
  return block_max(std::array{value})[0];
}

template <std::size_t N>
MOEGRAPH_DEVICE std::array<std::uint32_t, N> block_sum(std::array<std::uint32_t, N> values) {
  return over_block(values, [](std::uint32_t value) { return warp_sum(value); });
}
// Of a sum that has `Bits` bits at most.
template <int Bits = 64>
MOEGRAPH_DEVICE Mass block_sum(Mass value) {
  return over_block(std::array{value}, [](Mass own) { return warp_sum<Bits>(own); })[0];
}

// For the end of a rare path that calls a function. The barrier orders nothing, but without it the
// compiler would test for diverged lanes in the usual path that follows.
MOEGRAPH_DEVICE void reconverge() { __syncthreads(); }

// The next place in a list. For an addition, or an increment without a limit, the compiler would
// first have the warp pool its requests, which costs more than it saves where few lanes ask.
MOEGRAPH_DEVICE unsigned take_slot(unsigned& size) { return atomicInc(&size, kMaxVocabulary); }

}  // namespace moegraph::detail
