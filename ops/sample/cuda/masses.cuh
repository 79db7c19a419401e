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
MOEGRAPH_DEVICE float quick_total(int tiles, QuickSoftmax softmax) {
  float own = 0.0F;
  for_each_entry(tiles, [&](int tile) { own += softmax.mass(tile_table()[tile]); });
  constexpr float kUnit = 0x1p32F;
  return static_cast<float>(block_sum<54>(static_cast<Mass>(own * kUnit))) / kUnit;
}

// Lane i gets the quick mass that lies ahead of candidate i, as a share of `base`. It is called
// once at most for each number of races. `is_sparse` says that few runs can be ahead of any.
template <int Races>
MOEGRAPH_DEVICE float quick_share_ahead(const Logits& logits, Cluster cluster, QuickSoftmax softmax,
                                        const Candidates& candidates, float base, bool is_sparse) {
  std::array<RunPrefix, Races> prefixes;
  Rank worst = candidates[0];
  MOEGRAPH_UNROLL
  for (int race = 0; race < Races; ++race) {
    prefixes[race] = RunPrefix::of(candidates[race]);
    --prefixes[race].last_index;  // the candidate itself is not ahead
    worst = std::min(worst, candidates[race]);
  }
  std::array<float, Races> sums{};
  const auto add = [&](int token, const Run& run) {
    Run masses;
    MOEGRAPH_UNROLL
    for (int i = 0; i < kRunSize; ++i) masses[i] = softmax.mass(run[i]);
    MOEGRAPH_UNROLL
    for (int race = 0; race < Races; ++race) {
      const float least = prefixes[race].least_in(token);
      float of_run = 0.0F;
      MOEGRAPH_UNROLL
      for (int i = 0; i < kRunSize; ++i)
        of_run = fmaf(run[i] >= least ? 1.0F : 0.0F, masses[i], of_run);
      sums[race] += of_run;
    }
  };
  if (is_sparse) {
    for_each_run_reaching(logits, cluster, value_of(key_in(worst)), [&](int token) {
      add(token, logits.open(logits.fetch(token, true), token).run);
    });
  } else {
    for_each_tile<Races == 1 ? 3 : 2>(logits, cluster, worst, [&](int tile, const auto& opened) {
      add(run_in(tile), opened.values());
    });
  }
  // What remains are a candidate's equals before it in its own run. The last warp looks for
  // them, since it has the fewest tiles.
  if (cluster.rank() == 0 && thread_id() >= block_size() - Races * kRunSize) {
    const int own_race = lane_id() / kRunSize % Races;
    const Rank candidate = select(candidates, own_race);
    const float value = value_of(key_in(candidate));
    const int token = (index_in(candidate) & -kRunSize) + lane_id() % kRunSize;
    const bool ties = token < index_in(candidate) && logits.at(token) == value;
    MOEGRAPH_UNROLL
    for (int race = 0; race < Races; ++race)
      sums[race] += ties && race == own_race ? softmax.mass(value) : 0.0F;
  }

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
