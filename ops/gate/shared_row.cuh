#pragma once

#include <algorithm>
#include <cstdint>

#include "common/row_reader.cuh"
#include "gate/keys.cuh"
#include "gate/plan.h"
#include "gate/row_lanes.cuh"

namespace moegraph::detail {

// A row of any size and grouping, with its keys in shared memory. A whole warp scans them once for
// each pick, taking the best rank below the last one: distinct and in range by construction.
class SharedRow {
 public:
  MOEGRAPH_DEVICE static RowLanes row_lanes(const GatePlan& /*plan*/) { return {kWarpSize}; }

  MOEGRAPH_DEVICE SharedRow(const GateParams& params, const GatePlan& /*plan*/, std::int64_t row,
                            Key* scratch)
      : p_(params),
        row_(reader_of<4>(params, row)),
        keys_(scratch),
        worths_(scratch + params.experts) {}

  MOEGRAPH_DEVICE float logit(int expert) const {
    return expert < row_.size() ? row_.at(expert) : -kInfinity;
  }

  MOEGRAPH_DEVICE Summary own_summary() const {
    Summary summary;
    for (int e = lane_id(); e < p_.experts; e += kWarpSize) summary.add(logit(e));
    return summary;
  }

  MOEGRAPH_DEVICE Mass own_mass(const Softmax& softmax) const {
    Mass mass = 0;
    for (int e = lane_id(); e < p_.experts; e += kWarpSize) mass += softmax.mass(logit(e));
    return mass;
  }

  MOEGRAPH_DEVICE void pick_best(const Scorer& scorer, int* picks) const {
    store_keys(scorer);
    if (p_.groups > 1) drop_groups();
    Rank last = ~Rank{0};
    for (int pick = 0; pick < p_.k; ++pick) {
      Rank best = 0;
      for (int e = lane_id(); e < p_.experts; e += kWarpSize) {
        const Rank rank = rank_of(keys_[e], e);
        if (rank < last) best = std::max(best, rank);
      }
      last = warp_max(best);
      if (lane_id() == 0) picks[pick] = index_in(last);
    }
  }

 private:
  MOEGRAPH_DEVICE void store_keys(const Scorer& scorer) const {
    const int size = p_.group_size();
    for (int group = 0; group < p_.groups; ++group) {
      BestTwo best;
      for (int e = group * size + lane_id(); e < (group + 1) * size; e += kWarpSize) {
        const float x = logit(e);
        const float bias = p_.bias ? p_.bias.real(e) : 0.0F;
        const ExpertKeys keys =
            keys_of_expert(p_, x, p_.ranks_by_score() ? scorer.score(x) + bias : 0.0F);
        keys_[e] = keys.rank;
        best.add({keys.group});
      }
      best = merge_best_two(best, kWarpSize);
      if (lane_id() == 0) worths_[group] = best.worth(p_.group_score);
    }
    __syncwarp();
  }

  // Finds the last kept group's rank bit by bit, which stays linear in the number of groups.
  MOEGRAPH_DEVICE void drop_groups() const {
    Rank last_kept = 0;
    for (Rank bit = Rank{1} << (kRankBits - 1); bit != 0; bit >>= 1) {
      int reach = 0;
      for (int group = lane_id(); group < p_.groups; group += kWarpSize) {
        reach += rank_of(worths_[group], group) >= (last_kept | bit) ? 1 : 0;
      }
      reach = __reduce_add_sync(kFullWarp, reach);
      if (reach >= p_.top_groups) last_kept |= bit;
      if (reach == p_.top_groups) break;
    }
    for (int e = lane_id(); e < p_.experts; e += kWarpSize) {
      const int group = e / p_.group_size();
      if (rank_of(worths_[group], group) < last_kept) keys_[e] = kNoKey;
    }
  }

  const GateParams& p_;
  RowReader<4> row_;
  Key* keys_;
  Key* worths_;
};

}  // namespace moegraph::detail
