#pragma once

// The passes that take exp of a whole row. Their time is their count of instructions.

#include <algorithm>
#include <array>

#include "sample/cuda/tiles.cuh"

namespace moegraph::detail {

// A Prefix that costs one comparison a logit: all runs but one lie on one side of its last token.
struct RunPrefix {
  float last_value;
  float next_value;  // the float above
  int last_index;

  MOEGRAPH_DEVICE static RunPrefix of(Rank last) {
    return {value_of(key_in(last)), value_of(key_in(last) + 1), index_in(last)};
  }

  // For the run that holds the last token.
  MOEGRAPH_DEVICE Mass mass_of_ties(const Softmax& softmax, int token,
                                    const LaneLogits& run) const {
    unsigned ties = 0;
    MOEGRAPH_UNROLL
    for (int i = 0; i < kTokensPerLane - 1; ++i)
      ties += run[i] == last_value && i <= last_index - token ? 1 : 0;
    return ties * softmax.mass_of_capped(last_value);
  }
};

// Adds to each sum the mass of the run's tokens in its prefix. The logits are capped.
template <std::size_t N>
MOEGRAPH_DEVICE void add_masses(std::array<Mass, N>& sums, const std::array<RunPrefix, N>& prefixes,
                                const Softmax& softmax, int token, const LaneLogits& run) {
  std::array<float, N> least;
  MOEGRAPH_UNROLL
  for (std::size_t n = 0; n < N; ++n) {
    const RunPrefix prefix = prefixes[n];
    const int past_last = token + kTokensPerLane - 1 - prefix.last_index;
    least[n] = past_last <= 0 ? prefix.last_value : prefix.next_value;
    if (past_last > 0 && past_last < kTokensPerLane)
      sums[n] += prefix.mass_of_ties(softmax, token, run);
  }
  MOEGRAPH_UNROLL
  for (int i = 0; i < kTokensPerLane; ++i) {
    const Mass mass = softmax.mass_of_capped(run[i]);
    MOEGRAPH_UNROLL
    for (std::size_t n = 0; n < N; ++n) sums[n] += run[i] >= least[n] ? mass : 0;
  }
}

// This thread's share of the mass of each prefix.
template <std::size_t N>
MOEGRAPH_DEVICE std::array<Mass, N> own_masses(const Tiles& tiles, const Softmax& softmax,
                                               const std::array<Rank, N>& lasts) {
  std::array<RunPrefix, N> prefixes;
  Rank worst = lasts[0];
  MOEGRAPH_UNROLL
  for (std::size_t n = 0; n < N; ++n) {
    prefixes[n] = RunPrefix::of(lasts[n]);
    worst = std::min(worst, lasts[n]);
  }
  std::array<Mass, N> sums{};
  tiles.for_each_run_reaching(value_of(key_in(worst)), [&](int token, const LaneLogits& run) {
    add_masses(sums, prefixes, softmax, token, run);
  });
  return sums;
}

// Lane i runs race i % 4, for tiles and for tokens alike.
MOEGRAPH_DEVICE int own_race() { return lane_id() % kRaces; }

MOEGRAPH_OUT_OF_LINE static Rank entry_of(Noise noise, Noise::Level level, int race, int id,
                                          Mass mass) {
  return mass == 0 ? 0 : race_entry(mass, select(noise.words(level, id), race), id);
}

struct TileRace {
  Rank leader = 0;  // in this lane's race
  Mass mass = 0;    // this thread's share of the prefix
};

// A warp sums a tile and leaves it with four lanes, so noise is made for eight tiles at once.
MOEGRAPH_DEVICE TileRace race_tiles(const Tiles& tiles, const Softmax& softmax, Rank last,
                                    const Noise& noise) {
  constexpr int kRunMassBits = kPeakMassBits + 4;
  const std::array prefix{RunPrefix::of(last)};
  const int end = tiles.reader.size() + lane_id() * kTokensPerLane;  // the warp leaves together
  TileRace own;
  LaneReader::Pending next{};
  tiles.reader.load(next, tiles.first);
  MOEGRAPH_NO_UNROLL
  for (int token = tiles.first; token < end;) {
    const int held_tile = (token + lane_id() / kRaces * tiles.step) / kTileSize;
    Mass held_mass = 0;
    MOEGRAPH_NO_UNROLL
    for (int turn = 0; turn < kWarpSize / kRaces && token < end; ++turn, token += tiles.step) {
      std::array<Mass, 1> sum{};
      const LaneReader::Pending loaded = next;
      tiles.reader.load(next, token + tiles.step);
      if (token < tiles.reader.size()) {
        add_masses(sum, prefix, softmax, token, tiles.values(loaded, token));
      }
      own.mass += sum[0];
      const Mass of_tile = warp_sum<kRunMassBits>(sum[0]);
      if (turn == lane_id() / kRaces) held_mass = of_tile;
    }
    own.leader =
        std::max(own.leader, entry_of(noise, Noise::kTile, own_race(), held_tile, held_mass));
  }
  return own;
}

}  // namespace moegraph::detail
