#pragma once

// The two levels of a draw. Each block of a cluster runs them for itself.

#include <algorithm>
#include <array>
#include <cstdint>

#include "sample/cuda/masses.cuh"
#include "sample/cuda/quick_race.cuh"

namespace moegraph::detail {

using RaceTiles = std::array<int, kRaces>;

// Lane i gets the tile's entry in race i % 4. Inlined, the noise's keys would be hoisted out of the
// caller's loop, and spill.
MOEGRAPH_OUT_OF_LINE static Rank exact_tile_entry(Mass mass, Noise noise, int tile) {
  return race_entry(mass, select(noise.words(Noise::kTile, tile), lane_id() % kRaces), tile);
}

// Among the tiles of those threads that are `contending`, as for_each_entry() shares them out.
MOEGRAPH_OUT_OF_LINE static RaceTiles race_tiles_exactly(Logits logits, Softmax softmax, Rank last,
                                                         Noise noise, bool contending) {
  Rank leader = 0;
  for_each_tile_if<1>(
      logits, {kAlone}, [&](int tile) { return contending && rank_of_tile(tile) >= last; },
      [&](int tile, const OpenRun& opened) {
        const Run run = RunPrefix::of(last).cut(run_in(tile), opened.run);
        leader =
            std::max(leader, exact_tile_entry(warp_sum(exact_mass(softmax, run)), noise, tile));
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
MOEGRAPH_DEVICE RaceTiles race_tiles(const Logits& logits, int tiles, const Softmax& softmax,
                                     Rank last, const Noise& noise) {
  constexpr float kWithinReach = 1.0F - 0x1p-14F;
  const QuickSoftmax quick = QuickSoftmax::of(softmax);
  std::array<float, Races> best{}, second{}, assured{};
  std::array<std::uint32_t, Races> best_tile{};
  for_each_entry(tiles, [&](int tile) {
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
  if (settled) return winners;
  winners = race_tiles_exactly(logits, softmax, last, noise, contending);
  MOEGRAPH_UNROLL
  for (int race = 0; race < Races; ++race) winners[race] = uniform(winners[race]);
  return winners;
}

// The winner's rank, with a thread for each token of the tile.
MOEGRAPH_OUT_OF_LINE static Rank race_tokens_exactly(Logits logits, Softmax softmax, Rank last,
                                                     Noise noise, int race, int tile) {
  const int token = tile * kTileSize + thread_id();
  const float logit =
      thread_id() < kTileSize && token < logits.size() ? logits.at(token) : -kInfinity;
  const Mass mass = Prefix(last).holds(logit, token) ? softmax.mass_of_capped(logit) : 0;
  const int winner =
      index_in(block_max(race_entry(mass, select(noise.words(Noise::kToken, token), race), token)));
  return rank_of(key_of_finite(logits.at(winner)), winner);
}

// A thread for each race and token of its tile. Returns the winners' ranks. A block barrier must
// come before the next call.
template <int Races>
MOEGRAPH_DEVICE Candidates race_tokens(const Logits& logits, const Softmax& softmax, Rank last,
                                       const Noise& noise, const RaceTiles& tiles) {
  static_assert(kTileSize == kEntrants);
  // An exact mass is rounded down by less than 2^-42, which is 4 u of this.
  constexpr float kLeastMass = 0x1p-20F;
  const QuickSoftmax quick = QuickSoftmax::of(softmax);
  const RunPrefix prefix = RunPrefix::of(last);
  MOEGRAPH_NO_UNROLL
  for (unsigned job = uniform(warp_id()); job < Races * kHeatsOfARace; job += block_warps()) {
    const auto race = static_cast<int>(Races > 1 ? job / kHeatsOfARace : 0);
    const auto heat = static_cast<int>(job % kHeatsOfARace);
    const int token = select(tiles, race) * kTileSize + heat * kWarpSize + lane_id();
    const float logit = token < logits.size() ? logits.at(token) : -kInfinity;
    const float speed = quick_speed(select(noise.words(Noise::kToken, token), race));
    const float mass = prefix.holds(logit, token) ? quick.mass(logit) : 0.0F;
    run_heat(race, heat, {mass, speed, mass < kLeastMass, key_of_finite(logit)});
    if (Races == 1) break;  // a block has a warp for each heat
  }
  __syncthreads();
  Candidates winners{};
  bool settled = true;
  MOEGRAPH_UNROLL
  for (int race = 0; race < Races; ++race) {
    const QuickResult result = result_of_race(race);
    winners[race] = rank_of(result.tag, tiles[race] * kTileSize + result.place);
    settled &= result.is_settled;
  }
  if (settled) return winners;
  MOEGRAPH_NO_UNROLL
  for (int race = 0; race < Races; ++race) {
    const Rank winner =
        uniform(race_tokens_exactly(logits, softmax, last, noise, race, select(tiles, race)));
    MOEGRAPH_UNROLL
    for (int i = 0; i < Races; ++i) winners[i] = i == race ? winner : winners[i];
  }
  return winners;
}

}  // namespace moegraph::detail
