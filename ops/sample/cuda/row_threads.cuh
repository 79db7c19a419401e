#pragma once

#include <array>
#include <cstdint>

#include "moegraph/detail/simt.cuh"
#include "sample/plan.h"
#include "sample/race.h"

namespace moegraph::detail {

// All the threads that share a row: one block, or a cluster of them.
class RowThreads {
 public:
  // Two sets in turn: a fast warp may write the next while a slow one still reads the last.
  using Shared = std::array<std::array<std::array<std::uint64_t, kSampleMaxWarps>, kRaces + 1>, 2>;

  MOEGRAPH_DEVICE RowThreads(Cluster blocks, Shared& shared)
      : cluster(blocks), shared_(shared), index_(blocks.rank() * block_size() + thread_id()) {}

  MOEGRAPH_DEVICE int index() const { return index_; }
  MOEGRAPH_DEVICE int count() const { return cluster.size * block_size(); }

  // The maximum of each of the first `Maxima` values and the sum of each other. Every thread gets
  // the result, through one barrier over all of them.
  template <int Maxima, class T, std::size_t N>
  MOEGRAPH_DEVICE std::array<T, N> reduce(std::array<T, N> values) {
    constexpr int kValues = N;
    const auto over_warp = [](int i, T value) {
      return i < Maxima ? warp_max(value) : static_cast<T>(warp_sum(value));
    };
    auto& slots = shared_[turn_];
    turn_ ^= 1;
    MOEGRAPH_UNROLL
    for (int i = 0; i < kValues; ++i) {
      const T of_warp = over_warp(i, values[i]);
      if (lane_id() == 0) slots[i][warp_id()] = of_warp;
    }
    cluster.sync();

    // Four lanes read each block, and all their loads are in flight together.
    constexpr int kLanes = kWarpSize / kMaxClusterSize;
    const bool reads = lane_id() / kLanes < cluster.size;
    const auto& theirs = *cluster.peer(&slots, reads ? lane_id() / kLanes : 0);
    values = {};
    MOEGRAPH_UNROLL
    for (int base = 0; base < kSampleMaxWarps; base += kLanes) {
      const int warp = base + lane_id() % kLanes;
      MOEGRAPH_UNROLL
      for (int i = 0; i < kValues; ++i) {
        const T value = reads && warp < block_warps() ? static_cast<T>(theirs[i][warp]) : 0;
        values[i] = i < Maxima ? std::max(values[i], value) : values[i] + value;
      }
    }
    MOEGRAPH_UNROLL
    for (int i = 0; i < kValues; ++i) values[i] = over_warp(i, values[i]);
    return values;
  }
  MOEGRAPH_DEVICE std::uint64_t max(std::uint64_t own) { return reduce<1>(std::array{own})[0]; }
  MOEGRAPH_DEVICE std::uint64_t sum(std::uint64_t own) { return reduce<0>(std::array{own})[0]; }

  Cluster cluster;

 private:
  Shared& shared_;
  int index_;
  int turn_ = 0;
};

}  // namespace moegraph::detail
