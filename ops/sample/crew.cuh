#pragma once

#include <array>
#include <cstdint>

#include "moegraph/detail/simt.cuh"
#include "sample/plan.h"
#include "sample/race.h"

namespace moegraph::detail {

// All the threads that share a row: one block, or a cluster of them.
class Crew {
 public:
  template <std::size_t N>
  using Words = std::array<std::uint64_t, N>;

  // Two sets in turn: a fast warp may write the next while a slow one still reads the last.
  using Shared = std::array<std::array<Words<kSampleMaxWarps>, kRaces>, 2>;

  MOEGRAPH_DEVICE Crew(Cluster blocks, Shared& shared) : cluster(blocks), shared_(shared) {}

  MOEGRAPH_DEVICE int thread() const { return cluster.rank() * block_size() + thread_id(); }
  MOEGRAPH_DEVICE int threads() const { return cluster.size * block_size(); }
  MOEGRAPH_DEVICE int warp() const { return thread() / kWarpSize; }
  MOEGRAPH_DEVICE int warps() const { return threads() / kWarpSize; }

  // Each gives every thread the result, through one barrier over the whole crew.
  template <std::size_t N>
  MOEGRAPH_DEVICE Words<N> max(const Words<N>& own) {
    return reduce<false>(own);
  }
  template <std::size_t N>
  MOEGRAPH_DEVICE Words<N> sum(const Words<N>& own) {
    return reduce<true>(own);
  }
  MOEGRAPH_DEVICE std::uint64_t max(std::uint64_t own) { return max(Words<1>{own})[0]; }
  MOEGRAPH_DEVICE std::uint64_t sum(std::uint64_t own) { return sum(Words<1>{own})[0]; }

  Cluster cluster;

 private:
  template <bool Sums, std::size_t N>
  MOEGRAPH_DEVICE Words<N> reduce(Words<N> values) {
    auto& slots = shared_[turn_];
    turn_ ^= 1;
    MOEGRAPH_UNROLL
    for (std::size_t i = 0; i < N; ++i) {
      const std::uint64_t of_warp = Sums ? warp_sum(values[i]) : warp_max(values[i]);
      if (lane_id() == 0) slots[i][warp_id()] = of_warp;
    }
    cluster.sync();
    values = {};
    MOEGRAPH_NO_UNROLL
    for (int other = lane_id(); other < warps(); other += kWarpSize) {
      const auto& theirs = *cluster.peer(&slots, other / block_warps());
      MOEGRAPH_UNROLL
      for (std::size_t i = 0; i < N; ++i) {
        const std::uint64_t value = theirs[i][other % block_warps()];
        values[i] = Sums ? values[i] + value : std::max(values[i], value);
      }
    }
    MOEGRAPH_UNROLL
    for (std::size_t i = 0; i < N; ++i)
      values[i] = Sums ? warp_sum(values[i]) : warp_max(values[i]);
    return values;
  }

  Shared& shared_;
  int turn_ = 0;
};

}  // namespace moegraph::detail
