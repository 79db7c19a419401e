#pragma once

// The passes that sum masses. Their time is their count of instructions.

#include <algorithm>
#include <array>

#include "sample/cuda/quick_mass.cuh"
#include "sample/cuda/tiles.cuh"

namespace moegraph::detail {

MOEGRAPH_DEVICE Mass exact_mass(const Softmax& softmax, const Run& run) {
  Mass sum = 0;
  MOEGRAPH_UNROLL
  for (int i = 0; i < kRunSize; ++i) sum += softmax.mass_of_capped(run[i]);
  return sum;
}

MOEGRAPH_OUT_OF_LINE static Mass exact_mass_of_prefix(Logits logits, Cluster cluster,
                                                      Softmax softmax, Rank last) {
  Mass own = 0;
  if (last == kLastFinite) {
    for_each_tile<3>(logits, cluster, last, [&](int /*tile*/, const auto& opened) {
      own += exact_mass(softmax, opened.values());
    });
  } else {
    const RunPrefix prefix = RunPrefix::of(last);
    for_each_tile<1>(logits, cluster, last, [&](int tile, const auto& opened) {
      own += exact_mass(softmax, prefix.cut(run_in(tile), opened.values()));
    });
  }
  const Mass of_block = block_sum(own);
  if (cluster.size == kAlone) return of_block;
  if (thread_id() < cluster.size)
    *cluster.peer(&shared().of_blocks[cluster.rank()], thread_id()) = of_block;
  cluster.sync();
  const Mass all = warp_sum(lane_id() < cluster.size ? shared().of_blocks[lane_id()] : 0);
  cluster.sync();
  return all;
}

// Of the prefix whose weights the table holds, within kQuickTotalError.
MOEGRAPH_DEVICE float quick_total(int tiles, QuickSoftmax softmax, Rank last) {
  float own = 0.0F;
  for_each_entry(tiles, [&](int tile) {
    if (rank_of_tile(tile) >= last) own += softmax.mass(tile_table()[tile]);
  });
  constexpr float kUnit = 0x1p32F;
  return static_cast<float>(block_sum<54>(static_cast<Mass>(own * kUnit))) / kUnit;
}

// Lane i gets the quick mass that lies ahead of candidate i, as a share of `base`. It is called
// once at most for each number of races.
template <int Races>
MOEGRAPH_DEVICE float quick_share_ahead(const Logits& logits, Cluster cluster, QuickSoftmax softmax,
                                        const Candidates& candidates, float base) {
  std::array<RunPrefix, Races> prefixes;
  Rank worst = candidates[0];
  MOEGRAPH_UNROLL
  for (int race = 0; race < Races; ++race) {
    prefixes[race] = RunPrefix::of(candidates[race]);
    --prefixes[race].last_index;  // the candidate itself is not ahead
    worst = std::min(worst, candidates[race]);
  }
  std::array<float, Races> sums{};
  for_each_tile<Races == 1 ? 3 : 2>(logits, cluster, worst, [&](int tile, const auto& opened) {
    const Run run = opened.values();
    const int token = run_in(tile);
    Run masses;
    MOEGRAPH_UNROLL
    for (int i = 0; i < kRunSize; ++i) masses[i] = softmax.mass(run[i]);
    bool has_ties = false;
    MOEGRAPH_UNROLL
    for (int race = 0; race < Races; ++race) {
      const float least = prefixes[race].least_in(token);
      float of_run = 0.0F;
      MOEGRAPH_UNROLL
      for (int i = 0; i < kRunSize; ++i)
        of_run = fmaf(run[i] >= least ? 1.0F : 0.0F, masses[i], of_run);
      sums[race] += of_run;
      has_ties |= prefixes[race].splits(token);
    }
    if (!has_ties) return;
    MOEGRAPH_UNROLL
    for (int race = 0; race < Races; ++race) {
      const RunPrefix& prefix = prefixes[race];
      if (!prefix.splits(token)) continue;
      const int ties = RunPrefix::count_ties(run, prefix.last_value, prefix.last_index - token);
      sums[race] = fmaf(static_cast<float>(ties), softmax.mass(prefix.last_value), sums[race]);
    }
  });

  // In fixed point, so that every block gets the same sums. Lane i adds that of race i % Races
  // in block i / Races.
  constexpr float kWhole = 0x1p30F;
  const float scale = kWhole * approximate_reciprocal(base);
  std::array<std::uint32_t, Races> of_warp;
  MOEGRAPH_UNROLL
  for (int race = 0; race < Races; ++race)
    of_warp[race] = warp_sum(__float2uint_rn(sums[race] * scale));
  std::uint32_t* total =
      Races == 1 ? &shared().counters.ahead_of_first : &shared().counters.ahead[lane_id() % Races];
  const std::uint32_t own = select(of_warp, lane_id() % Races);
  if (own != 0 && lane_id() / Races < cluster.size)
    atomicAdd(cluster.peer(total, lane_id() / Races), own);
  cluster.sync();
  return static_cast<float>(*total) / kWhole;
}

// How far such a share can be from the exact one, near `share`. Besides the errors of its masses
// and of the base, a thread rounds for each of its tiles, and once to 2^-30.
MOEGRAPH_DEVICE float margin_of_share(float share, int tiles) {
  const int roundings = 24 + tiles / (kSampleMaxWarps / 2);
  const float error = kQuickMassError + kQuickTotalError + static_cast<float>(roundings) * 0x1p-24F;
  return fmaf(share, error, 0x1p-18F);
}

}  // namespace moegraph::detail
