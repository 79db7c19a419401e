#pragma once

// The exact keys that experts and groups are ranked by.

#include "gate/params.h"
#include "math/summary.h"
#include "moegraph/detail/simt.cuh"

namespace moegraph::detail {

struct ExpertKeys {
  Key rank;   // what the expert is picked by
  Key group;  // what it brings to its group's worth
};

MOEGRAPH_DEVICE ExpertKeys keys_of_expert(const GateParams& p, float logit, float biased_score) {
  const Key rank = key_of(p.bias ? biased_rank_value(logit, biased_score) : logit);
  return {rank, p.sums_groups() ? key_of(biased_score) : rank};
}

MOEGRAPH_DEVICE Summary warp_summary(const Summary& own) {
  return {value_of(warp_max(key_of(own.largest))), __ballot_sync(kFullWarp, own.non_finite()) != 0};
}

MOEGRAPH_DEVICE BestTwo of_other_lane(BestTwo own, int lane_bit) {
  return {__shfl_xor_sync(kFullWarp, own.first, lane_bit),
          __shfl_xor_sync(kFullWarp, own.second, lane_bit)};
}

// Over each aligned run of `width` lanes.
MOEGRAPH_DEVICE BestTwo merge_best_two(BestTwo best, int width) {
  MOEGRAPH_NO_UNROLL
  for (int step = 1; step < width; step *= 2) best.add(of_other_lane(best, step));
  return best;
}

}  // namespace moegraph::detail
