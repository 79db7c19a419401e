#pragma once

// Searches for the rank at which a count or a mass runs out. Each step narrows a window to one bin
// of 1,024, so none takes more than eight, whatever the logits are. Most take one or two.

#include <algorithm>
#include <cstdint>

#include "sample/cuda/histogram.cuh"
#include "sample/cuda/ranked_list.cuh"

namespace moegraph::detail {

inline constexpr int kStepsByValue = 2;

// A window may hold every token, so none takes a branch: those outside it go to a spare bin.
MOEGRAPH_DEVICE void count_into_bins(const Logits& logits, Cluster cluster, const Bins& bins) {
  const Window window = bins.window();
  const RunPrefix through = RunPrefix::of(window.low);
  const RunPrefix above = RunPrefix::of(window.high + 1);
  const auto count = [](bool is_inside, int bin) {
    atomicAdd(&shared().counts[is_inside ? bin : kBins], 1U);
  };
  for_each_tile<2>(logits, cluster, window.low, [&](int tile, const auto& opened) {
    const Run run = opened.values();
    const int token = run_in(tile);
    if (bins.go_by_value() && !through.splits(token) && !above.splits(token)) {
      const float least = through.least_in(token);
      const float too_high = above.least_in(token);
      MOEGRAPH_UNROLL
      for (int i = 0; i < kRunSize; ++i)
        count(run[i] >= least && run[i] < too_high, bins.bin_of_value(run[i]));
      return;
    }
    MOEGRAPH_UNROLL
    for (int i = 0; i < kRunSize; ++i) {
      const Rank rank = rank_of(key_of_finite(run[i]), token + i);
      count(window.high - rank <= window.high - window.low, bins.bin_of(rank, run[i]));
    }
  });
}

// Neighbours often share a bin when a row has few values. One addition for them all spares shared
// memory a queue.
MOEGRAPH_DEVICE void weigh_into_bins(const Logits& logits, Cluster cluster, const Softmax& softmax,
                                     const Bins& bins) {
  int open_bin = 0;
  std::uint32_t count = 0;
  Mass mass = 0;
  const auto flush = [&] {
    if (count == 0) return;
    atomicAdd(&shared().counts[open_bin], count);
    add_mass_to_bin(open_bin, mass);
    count = 0;
    mass = 0;
  };
  for_each_token<2>(logits, cluster, bins.window(), [&](Rank rank, float logit) {
    const int bin = bins.bin_of(rank, logit);
    if (bin != open_bin) flush();
    open_bin = bin;
    ++count;
    mass += softmax.mass_of_capped(logit);
  });
  flush();
}

// The first rank at which the tokens' count or mass, from the top of the window on, reaches
// `needed`, or else the window's end. The search looks down to `guess` first.
template <bool ByMass>
MOEGRAPH_OUT_OF_LINE Rank select_rank(Logits logits, Cluster cluster, Softmax softmax,
                                      Window window, Rank guess, std::uint64_t needed) {
  MOEGRAPH_NO_UNROLL
  for (int step = 0;; ++step) {
    const Bins bins({step == 0 ? guess : window.low, window.high}, step < kStepsByValue);
    clear_histogram<ByMass>();
    ByMass ? weigh_into_bins(logits, cluster, softmax, bins)
           : count_into_bins(logits, cluster, bins);
    const Crossing crossing = find_crossing<ByMass>(cluster, needed);
    needed -= crossing.ahead;
    if (crossing.bin < kBins) {
      window = bins.window_of(crossing.bin);
      if (crossing.count <= block_size()) break;
    } else {
      if (bins.window().low == window.low) return window.low;
      window.high = bins.window().low - 1;
    }
  }
  const int size = gather_window(logits, cluster, window);
  sort_gathered(size);
  if (!ByMass) return shared().sorted[needed - 1];
  const ListEntry own = weigh_sorted(softmax, size);
  return shared()
      .sorted[__syncthreads_count(own.rank != 0 && own.ahead + own.mass < needed ? 1 : 0)];
}

}  // namespace moegraph::detail
