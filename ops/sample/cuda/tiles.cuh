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

MOEGRAPH_DEVICE int run_in(int tile) { return tile * kTileSize + lane_id() * kRunSize; }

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

// The block's share of the tiles that a pass is to read. Listed, they go to its warps in turn.
class TileList {
 public:
  // The whole block makes it. A block barrier must come before the next one is made.
  template <class Wanted>
  MOEGRAPH_DEVICE TileList(int tiles, Cluster team, const Wanted& wanted)
      : listed_(listed_tiles(tiles)) {
    for_each_entry(tiles, [&](int tile) {
      if ((tile & (team.size - 1)) != team.rank() || !wanted(tile)) return;
      listed_[take_slot(shared().counters.listed_size)] = static_cast<std::uint16_t>(tile);
    });
    __syncthreads();
    size_ = uniform(static_cast<int>(shared().counters.listed_size));
    __syncthreads();
    if (thread_id() == 0) shared().counters.listed_size = 0;
  }

  MOEGRAPH_DEVICE int size() const { return size_; }
  // Any number, for a place up to kListSlack past the end.
  MOEGRAPH_DEVICE int operator()(int place) const { return listed_[place]; }

 private:
  std::uint16_t* listed_;
  int size_;
};

// It loads `InFlight` tiles of a plain row at once, and half as many of others, which take more
// registers. A pass with one tile in flight is rare, and gets no plain readers.
template <int InFlight, class Visit>
MOEGRAPH_DEVICE void stream_listed(const Logits& logits, const TileList& list, int first, int end,
                                   const Visit& visit) {
  static_assert((InFlight - 1) * kSampleMaxWarps <= kListSlack);
  if constexpr (InFlight == 1) {
    stream_tiles<1>(logits, first, end, block_warps(), list, visit);
  } else {
    logits.with_reader([&]<class Reader>(const Reader& reader) {
      stream_tiles<std::is_same_v<Reader, Logits> ? InFlight / 2 : InFlight>(
          reader, first, end, block_warps(), list, visit);
    });
  }
}

// The warp calls `visit(tile, opened)` for its share of the tiles that are `wanted`.
template <int InFlight, class Wanted, class Visit>
MOEGRAPH_DEVICE void for_each_tile_if(const Logits& logits, Cluster team, const Wanted& wanted,
                                      const Visit& visit) {
  const TileList list(logits.tiles(), team, wanted);
  stream_listed<InFlight>(logits, list, uniform(warp_id()), list.size(), visit);
}

// A lane calls `visit(token)` for each of its runs whose peak reaches `bound`. Where few do, it
// first collects those of up to 32 tiles, so that the lanes visit theirs at the same time.
template <class Visit>
MOEGRAPH_DEVICE void for_each_run_reaching(const Logits& logits, Cluster team, float bound,
                                           const Visit& visit) {
  const Key least = key_of_finite(bound);
  const TileList list(logits.tiles(), team,
                      [&](int tile) { return tile_table()[tile].peak >= least; });
  const int step = block_warps();
  MOEGRAPH_NO_UNROLL
  for (int first = uniform(warp_id()); first < list.size(); first += 32 * step) {
    unsigned held = 0;
    unsigned bit = 1;
    stream_listed<4>(logits, list, first, std::min(first + 32 * step, list.size()),
                     [&](int /*tile*/, const auto& opened) {
                       held |= opened.peak() >= bound ? bit : 0;
                       bit *= 2;
                     });
    MOEGRAPH_NO_UNROLL
    for (; held != 0; held &= held - 1) visit(run_in(list(first + lowest_bit(held) * step)));
  }
}

// As for_each_tile_if, for the tiles that can hold a rank of `last` or better.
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

  MOEGRAPH_DEVICE bool holds(float logit, int token) const {
    return logit >= (token <= last_index ? last_value : next_value);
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
    for (int i = 0; i < kRunSize; ++i) run[i] = holds(run[i], token + i) ? run[i] : -kInfinity;
    return run;
  }
};

}  // namespace moegraph::detail
