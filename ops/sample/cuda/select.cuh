#pragma once

// Searches for the rank at which a count or a mass runs out. Each step narrows a window to one bin
// of 1,024, so none takes more than eight, whatever the logits are. Most take one or two.

#include <algorithm>
#include <cstdint>

#include "sample/cuda/histogram.cuh"
#include "sample/cuda/ranked_list.cuh"

namespace moegraph::detail {

inline constexpr int kStepsByValue = 2;

// Neighbours often share a bin when a row has few values. One addition for them all spares shared
// memory a queue.
template <bool ByMass>
MOEGRAPH_DEVICE void fill_histogram(const Logits& logits, Cluster cluster, const Softmax& softmax,
                                    const Bins& bins) {
  int open_bin = 0;
  std::uint32_t count = 0;
  Mass mass = 0;
  const auto flush = [&] {
    if (count == 0) return;
    atomicAdd(&shared().counts[open_bin], count);
    if (ByMass) add_mass_to_bin(open_bin, mass);
    count = 0;
    mass = 0;
  };
  clear_histogram<ByMass>();
  for_each_token<2>(logits, cluster, bins.window(), [&](Rank rank, float logit) {
    const int bin = bins.bin_of(rank, logit);
    if (bin != open_bin) flush();
    open_bin = bin;
    ++count;
    if (ByMass) mass += softmax.mass_of_capped(logit);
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
    fill_histogram<ByMass>(logits, cluster, softmax, bins);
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
