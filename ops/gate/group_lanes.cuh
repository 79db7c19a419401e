#pragma once

#include <array>

#include "gate/dense.h"
#include "gate/keys.cuh"

namespace moegraph::detail {

// The groups of `Rows` rows in registers, with N experts a lane. A group is a power of two of
// neighbouring lanes, and the whole warp makes each call.
template <int N, int Rows>
class GroupLanes {
 public:
  using Worths = std::array<Key, Rows>;

  MOEGRAPH_DEVICE explicit GroupLanes(const DenseGate& call)
      : experts_(call.experts), width_(call.lanes_per_group), leader_(lane_id() & -width_) {}

  MOEGRAPH_DEVICE bool has_experts(int lane) const { return lane * N < experts_; }

  // From each lane's best two to its group's.
  MOEGRAPH_DEVICE void merge(std::array<BestTwo, Rows>& best) const {
    MOEGRAPH_UNROLL
    for (int step = 1; step < kWarpSize && step < width_; step *= 2) {
      MOEGRAPH_UNROLL
      for (int r = 0; r < Rows; ++r) best[r].add(of_other_lane(best[r], step));
    }
  }

  // Counts the groups for which `holds(their worth, own worth, they come earlier)`, this lane's
  // own among them. Its lanes share out the comparisons, and each makes two at a time.
  template <class Holds>
  MOEGRAPH_DEVICE std::array<int, Rows> count(const Worths& worths, const Holds& holds) const {
    const unsigned own_lanes = kFullWarp >> (kWarpSize - width_) << leader_;
    std::array<int, Rows> counts{};
    int first = 0;
    MOEGRAPH_NO_UNROLL
    do {
      MOEGRAPH_UNROLL
      for (int turn = 0; turn < 2; ++turn, first += width_ * width_) {
        const int other = first + (lane_id() - leader_) * width_;
        MOEGRAPH_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Key theirs = __shfl_sync(kFullWarp, worths[r], other);
          const bool counts_here = holds(theirs, worths[r], other < leader_) && has_experts(other);
          counts[r] += __popc(__ballot_sync(kFullWarp, counts_here) & own_lanes);
        }
      }
    } while (has_experts(first));
    return counts;
  }

 private:
  int experts_;
  int width_;
  int leader_;
};

}  // namespace moegraph::detail
