#pragma once

// The two levels of a draw. Each block of a cluster runs them for itself.

#include <algorithm>
#include <array>
#include <cstdint>

#include "sample/cuda/masses.cuh"
#include "sample/cuda/quick_mass.cuh"

namespace moegraph::detail {

using RaceTiles = std::array<int, kRaces>;

// The whole warp calls it with a tile's runs. Lane i gets the tile's entry in race i % 4.
// Inlined, the noise's keys would be hoisted out of the caller's loop, and spill.
MOEGRAPH_OUT_OF_LINE static Rank exact_tile_entry(Softmax softmax, Rank last, Noise noise, int tile,
                                                  Run run) {
  const Mass mass = warp_sum(exact_mass(softmax, RunPrefix::of(last).cut(run_in(tile), run)));
  return race_entry(mass, select(noise.words(Noise::kTile, tile), lane_id() % kRaces), tile);
}

// Among the tiles of those threads that are `contending`, as for_each_entry() shares them out.
MOEGRAPH_OUT_OF_LINE static RaceTiles race_tiles_exactly(Logits logits, Softmax softmax, Rank last,
                                                         Noise noise, bool contending) {
  Rank leader = 0;
  for_each_tile_if<1>(
      logits, {kAlone}, [&](int tile) { return contending && rank_of_tile(tile) >= last; },
      [&](int tile, const OpenRun& opened) {
        leader = std::max(leader, exact_tile_entry(softmax, last, noise, tile, opened.run));
      });
  RaceTiles winners{};
  MOEGRAPH_NO_UNROLL
  for (int race = 0; race < kRaces; ++race) {
    const int winner = index_in(block_max<Rank>(lane_id() == race ? leader : 0));
    MOEGRAPH_UNROLL
    for (int i = 0; i < kRaces; ++i) winners[i] = i == race ? winner : winners[i];
  }
  return winners;
}

// The table holds the prefix's weights. A quick entry is within 2^-15 of the exact one: 256 u for
// the mass, 96 u for the noise, and a few roundings. So a race is settled if no second tile comes
// within twice that of the leader.
template <int Races>
MOEGRAPH_DEVICE RaceTiles race_tiles(const Logits& logits, const Softmax& softmax, Rank last,
                                     const Noise& noise) {
  constexpr float kWithinReach = 1.0F - 0x1p-14F;
  const QuickSoftmax quick = QuickSoftmax::of(softmax);
  std::array<float, Races> best{}, second{}, assured{};
  std::array<std::uint32_t, Races> best_tile{};
  for_each_entry(logits.tiles(), [&](int tile) {
    if (rank_of_tile(tile) < last) return;
    const float mass = quick.mass(tile_table()[tile]);
    const RandomWords words = noise.words(Noise::kTile, tile);
    MOEGRAPH_UNROLL
    for (int race = 0; race < Races; ++race) {
      const float speed = quick_speed(words[race]);
      const float entry = mass * speed;
      assured[race] = fmaxf(assured[race], (mass - kRoundedOffATile) * speed);
      second[race] = fmaxf(second[race], fminf(best[race], entry));
      best_tile[race] = entry > best[race] ? tile : best_tile[race];
      best[race] = fmaxf(best[race], entry);
    }
  });
  // Positive floats order as their bits do.
  const auto leading = block_max(std::bit_cast<std::array<std::uint32_t, Races>>(assured));

  // The high half counts the tiles within reach. If that is one, the low half names it.
  constexpr std::uint32_t kOne = 1U << 16;
  std::array<std::uint32_t, Races> rivals;
  bool contending = false;
  MOEGRAPH_UNROLL
  for (int race = 0; race < Races; ++race) {
    const float reach = float_of(leading[race]) * kWithinReach;
    rivals[race] =
        (best[race] >= reach ? kOne + best_tile[race] : 0) + (second[race] >= reach ? kOne : 0);
    contending |= rivals[race] != 0;
  }
  rivals = block_sum(rivals);
  RaceTiles winners{};
  bool settled = true;
  MOEGRAPH_UNROLL
  for (int race = 0; race < Races; ++race) {
    winners[race] = static_cast<int>(rivals[race] % kOne);
    settled &= rivals[race] < 2 * kOne;
  }
  return settled ? winners : race_tiles_exactly(logits, softmax, last, noise, contending);
}

// A thread for each race and token of its tile. Returns the winners' ranks.
template <int Races>
MOEGRAPH_DEVICE Candidates race_tokens(const Logits& logits, const Softmax& softmax, Rank last,
                                       const Noise& noise, const RaceTiles& tiles) {
  constexpr int kWarpsOfARace = kTileSize / kWarpSize;
  const Prefix prefix(last);
  MOEGRAPH_NO_UNROLL
  for (int job = uniform(warp_id()); job < Races * kWarpsOfARace; job += block_warps()) {
    const int race = Races > 1 ? job / kWarpsOfARace : 0;
    const int token = select(tiles, race) * kTileSize + job % kWarpsOfARace * kWarpSize + lane_id();
    const float logit = token < logits.size() ? logits.at(token) : -kInfinity;
    const std::uint32_t word = select(noise.words(Noise::kToken, token), race);
    const Mass mass = prefix.holds(logit, token) ? softmax.mass_of_capped(logit) : 0;
    const Rank entry = std::max(race_entry(mass, word, token), rank_of(0, token));  // no two equal
    if (entry != warp_max(entry)) continue;
    shared().of_warps[race][job % kWarpsOfARace] = entry;
    shared().of_warps[race][job % kWarpsOfARace + kWarpsOfARace] = key_of_finite(logit);
  }
  __syncthreads();
  Candidates winners{};
  MOEGRAPH_UNROLL
  for (int race = 0; race < Races; ++race) {
    const Rank entry = shared().of_warps[race][lane_id() % kWarpsOfARace];
    const auto key =
        static_cast<Key>(shared().of_warps[race][lane_id() % kWarpsOfARace + kWarpsOfARace]);
    const Rank leader = warp_max(entry);
    winners[race] = rank_of(warp_max(entry == leader ? key : 0), index_in(leader));
  }
  __syncthreads();
  return winners;
}

}  // namespace moegraph::detail
