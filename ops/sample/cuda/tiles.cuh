#pragma once

// The ways to walk a row. A warp reads a whole tile at a time.
//
// A pass is shared by a `team`: the row's cluster, or Cluster{1} if there is so little to do that
// each block had better do all of it than wait for the others. Every block has the same table of
// tiles, so all come to the same results.

#include <algorithm>
#include <array>
#include <type_traits>

#include "sample/cuda/logits.cuh"
#include "sample/cuda/shared.cuh"

namespace moegraph::detail {

inline constexpr int kAlone = 1;

MOEGRAPH_DEVICE int run_in(int tile) { return (tile * kWarpSize + lane_id()) * kRunSize; }

// No token of the tile ranks higher.
MOEGRAPH_DEVICE Rank rank_of_tile(int tile) {
  return rank_of(tile_table()[tile].peak, tile * kTileSize);
}

// Calls `visit(tile)` for this thread's share of the table. The first warps are the busiest in
// the passes, so here the last ones come first.
template <class Visit>
MOEGRAPH_DEVICE void for_each_entry(int tiles, const Visit& visit) {
  MOEGRAPH_NO_UNROLL
  for (int tile = block_size() - 1 - thread_id(); tile < tiles; tile += block_size()) visit(tile);
}

// The warp calls `visit(tile, opened)` for `tile_at(i)`, with i from `first` on in steps of `step`.
template <int InFlight, class Reader, class TileAt, class Visit>
MOEGRAPH_DEVICE void stream_tiles(const Reader& reader, int first, int end, int step,
                                  const TileAt& tile_at, const Visit& visit) {
  MOEGRAPH_NO_UNROLL
  for (; first < end; first += InFlight * step) {
    std::array<typename Reader::Fetched, InFlight> runs;
    std::array<int, InFlight> tiles;
    MOEGRAPH_UNROLL
    for (int i = 0; i < InFlight; ++i) {
      tiles[i] = tile_at(first + i * step);
      const int token = run_in(tiles[i]);
      runs[i] = reader.fetch(token, (i == 0 || i * step < end - first) && token < reader.size());
    }
    MOEGRAPH_UNROLL
    for (int i = 0; i < InFlight; ++i) {
      if (i > 0 && i * step >= end - first) break;
      visit(tiles[i], reader.open(runs[i], run_in(tiles[i])));
    }
  }
}

// The warp calls `visit(tile, opened)` for its share of the tiles that are `wanted`. They are
// listed first, so that each warp gets as many. A block barrier must come before the next such
// call. It loads `InFlight` tiles of a plain row at once, and half as many of others, which take
// more registers. A pass with one tile in flight is rare, and gets no plain readers.
template <int InFlight, class Wanted, class Visit>
MOEGRAPH_DEVICE void for_each_tile_if(const Logits& logits, Cluster team, const Wanted& wanted,
                                      const Visit& visit) {
  const int tiles = logits.tiles();
  std::uint16_t* listed = listed_tiles(tiles);
  for_each_entry(tiles, [&](int tile) {
    if ((tile & (team.size - 1)) != team.rank() || !wanted(tile)) return;
    listed[take_slot(shared().counters.listed_size)] = static_cast<std::uint16_t>(tile);
  });
  __syncthreads();
  const int size = uniform(static_cast<int>(shared().counters.listed_size));
  __syncthreads();
  if (thread_id() == 0) shared().counters.listed_size = 0;
  const int first = uniform(warp_id());
  const auto tile_at = [&](int i) { return int{listed[std::min(i, size - 1)]}; };
  if constexpr (InFlight == 1) {
    stream_tiles<1>(logits, first, size, block_warps(), tile_at, visit);
  } else {
    logits.with_reader([&]<class Reader>(const Reader& reader) {
      stream_tiles<std::is_same_v<Reader, Logits> ? InFlight / 2 : InFlight>(
          reader, first, size, block_warps(), tile_at, visit);
    });
  }
}

// The same for the tiles that can hold a rank of `last` or better.
template <int InFlight, class Visit>
MOEGRAPH_DEVICE void for_each_tile(const Logits& logits, Cluster team, Rank last,
                                   const Visit& visit) {
  for_each_tile_if<InFlight>(
      logits, team, [&](int tile) { return rank_of_tile(tile) >= last; }, visit);
}

// The ranks from `low` to `high`.
struct Window {
  Rank low;
  Rank high;
};

// Some lane calls `visit(rank, logit)` for each of the block's tokens in the window.
template <int InFlight, class Visit>
MOEGRAPH_DEVICE void for_each_token(const Logits& logits, Cluster team, Window window,
                                    const Visit& visit) {
  const float least = value_of(key_in(window.low));
  const float most = value_of(key_in(window.high));
  for_each_tile<InFlight>(logits, team, window.low, [&](int tile, const auto& opened) {
    if (opened.peak() < least) return;
    const Run run = opened.values();
    unsigned held = 0;
    MOEGRAPH_UNROLL
    for (int i = 0; i < kRunSize; ++i) held |= run[i] >= least && run[i] <= most ? 1U << i : 0;
    MOEGRAPH_NO_UNROLL
    for (; held != 0; held &= held - 1) {
      const float logit = select(run, lowest_bit(held));
      const Rank rank = rank_of(key_of_finite(logit), run_in(tile) + lowest_bit(held));
      if (rank >= window.low && rank <= window.high) visit(rank, logit);
    }
  });
}

// A Prefix that costs one comparison a logit: all runs but one lie on one side of its last token.
struct RunPrefix {
  float last_value;
  float next_value;  // the float above
  int last_index;

  MOEGRAPH_DEVICE static RunPrefix of(Rank last) {
    return {value_of(key_in(last)), value_of(key_in(last) + 1), index_in(last)};
  }

  // The least logit that is in the prefix wherever it stands in the run from `token` on.
  MOEGRAPH_DEVICE float least_in(int token) const {
    return token + kRunSize - 1 <= last_index ? last_value : next_value;
  }

  MOEGRAPH_DEVICE bool splits(int token) const {
    return static_cast<unsigned>(last_index - token) < kRunSize - 1;
  }

  // The run with -Inf for all that is not in the prefix.
  MOEGRAPH_DEVICE Run cut(int token, Run run) const {
    if (!splits(token)) {
      const float least = least_in(token);
      MOEGRAPH_UNROLL
      for (int i = 0; i < kRunSize; ++i) run[i] = run[i] >= least ? run[i] : -kInfinity;
      return run;
    }
    MOEGRAPH_UNROLL
    for (int i = 0; i < kRunSize; ++i) {
      run[i] = run[i] >= (i <= last_index - token ? last_value : next_value) ? run[i] : -kInfinity;
    }
    return run;
  }

  // For the run that it splits: how many tokens of the prefix lie below least_in().
  MOEGRAPH_OUT_OF_LINE static int count_ties(Run run, float value, int last) {
    int ties = 0;
    MOEGRAPH_UNROLL
    for (int i = 0; i < kRunSize - 1; ++i) ties += run[i] == value && i <= last ? 1 : 0;
    return ties;
  }
};

}  // namespace moegraph::detail
