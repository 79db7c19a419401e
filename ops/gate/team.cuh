#pragma once

#include "gate/params.h"
#include "math/summary.h"
#include "moegraph/detail/simt.cuh"

namespace moegraph::detail {

// The lanes that share a row. The teams of a warp stay in step, so collectives use the full mask.
struct Team {
  int width;

  MOEGRAPH_DEVICE int lane() const { return lane_id() & (width - 1); }

  // Bit i is the vote of the team's lane i.
  MOEGRAPH_DEVICE unsigned ballot(bool vote) const {
    const unsigned votes = __ballot_sync(kFullWarp, vote) >> (lane_id() - lane());
    return votes & (kFullWarp >> (kWarpSize - width));
  }

  MOEGRAPH_DEVICE Summary merge(const Summary& own) const {
    return {value_of(warp_max(key_of(own.largest), width)), ballot(own.non_finite()) != 0};
  }
};

// Over each aligned run of `width` lanes.
MOEGRAPH_DEVICE BestTwo merge_best_two(BestTwo best, int width) {
  for (int step = 1; step < width; step *= 2) {
    best.add({__shfl_xor_sync(kFullWarp, best.first, step),
              __shfl_xor_sync(kFullWarp, best.second, step)});
  }
  return best;
}

struct ExpertKeys {
  Key rank;   // what the expert is picked by
  Key group;  // what it brings to its group's worth
};

MOEGRAPH_DEVICE ExpertKeys keys_of_expert(const GateParams& p, float logit, float biased_score) {
  const Key rank = key_of(p.bias ? biased_rank_value(logit, biased_score) : logit);
  return {rank, p.sums_groups() ? key_of(biased_score) : rank};
}

}  // namespace moegraph::detail
