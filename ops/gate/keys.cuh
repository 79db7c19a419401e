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

MOEGRAPH_DEVICE ExpertKeys keys_of_expert(float logit, float biased_score, bool has_bias,
                                          bool sums_groups) {
  const Key rank = key_of(has_bias ? biased_rank_value(logit, biased_score) : logit);
  return {rank, sums_groups ? key_of(biased_score) : rank};
}

MOEGRAPH_DEVICE Summary warp_summary(const Summary& own) {
  return {value_of(warp_max(key_of(own.largest))), __ballot_sync(kFullWarp, own.non_finite()) != 0};
}

MOEGRAPH_DEVICE BestTwo of_other_lane(BestTwo own, int lane_bit) {
  return {__shfl_xor_sync(kFullWarp, own.first, lane_bit),
          __shfl_xor_sync(kFullWarp, own.second, lane_bit)};
}

}  // namespace moegraph::detail
