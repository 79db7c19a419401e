#pragma once

#include "gate/params.h"
#include "math/summary.h"
#include "moegraph/detail/simt.cuh"

namespace moegraph::detail {

// Over each aligned run of `width` lanes.
MOEGRAPH_DEVICE BestTwo merge_best_two(BestTwo best, int width) {
  MOEGRAPH_NO_UNROLL
  for (int step = 1; step < width; step *= 2) {
    best.add({__shfl_xor_sync(kFullWarp, best.first, step),
              __shfl_xor_sync(kFullWarp, best.second, step)});
  }
  return best;
}

// The lanes that share a row. The rows of a warp stay in step, so collectives use the full mask.
struct RowLanes {
  int width;

  MOEGRAPH_DEVICE int lane() const { return lane_id() & (width - 1); }

  // Bit i is the vote of the row's lane i.
  MOEGRAPH_DEVICE unsigned ballot(bool vote) const {
    const unsigned votes = __ballot_sync(kFullWarp, vote) >> (lane_id() - lane());
    return votes & (kFullWarp >> (kWarpSize - width));
  }

  // Whether this is the row's lowest lane to vote yes.
  MOEGRAPH_DEVICE bool is_first(bool vote) const {
    const unsigned own = 1U << lane_id();
    const unsigned up_to_own = 2 * own - (own >> lane());
    return (__ballot_sync(kFullWarp, vote) & up_to_own) == own;
  }

  MOEGRAPH_DEVICE Summary merge(const Summary& own) const {
    return {value_of(warp_max(key_of(own.largest), width)), ballot(own.non_finite()) != 0};
  }

  // A group is `lanes` neighbours, a power of two, and each brings its two best keys.
  MOEGRAPH_DEVICE bool is_group_kept(const GateParams& p, BestTwo own, int lanes) const {
    const int own_leader = lane() & -lanes;
    const Key worth = merge_best_two(own, lanes).worth(p.group_score);
    int ahead = 0;
    for (int group = 0; group < p.groups; ++group) {
      const Key other = __shfl_sync(kFullWarp, worth, group * lanes, width);
      ahead += other > worth || (other == worth && group * lanes < own_leader) ? 1 : 0;
    }
    return ahead < p.top_groups;
  }
};

}  // namespace moegraph::detail
