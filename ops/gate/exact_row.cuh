#pragma once

#include <algorithm>
#include <array>

#include "gate/keys.cuh"
#include "math/summary.h"

namespace moegraph::detail {

// A row in a warp's registers, whatever its values: what quick keys fall back on. A lane has N
// consecutive experts, or none.
template <int N>
class ExactRow {
 public:
  using Floats = std::array<float, N>;

  MOEGRAPH_DEVICE ExactRow(const GateParams& params, const Floats& logits)
      : p_(params), logits_(logits), has_experts_(lane_id() * N < params.experts) {
    summary_ = warp_summary(summary_of(logits));
    scorer_ = {p_.scoring, {summary_.peak()}};
    if (!p_.needs_total()) return;
    Mass mass = 0;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) mass += scorer_.softmax.mass(logits[i]);
    scorer_.set_total(warp_sum<kPeakMassBits + 5>(has_experts_ ? mass : 0));
  }

  MOEGRAPH_DEVICE Status status() const { return summary_.status(); }
  MOEGRAPH_DEVICE const Scorer& scorer() const { return scorer_; }

  // An expert is popped once at most and the row has k or more, so the picks are distinct and in
  // range whatever the logits are. Returns the one that this lane asks for.
  MOEGRAPH_DEVICE int pick_best(const Floats& biases, int lanes_per_group, int own_pick) const {
    std::array<Key, N> keys = eligible_keys(biases, lanes_per_group);
    int kept = 0;
    MOEGRAPH_NO_UNROLL
    for (int pick = 0; pick < p_.k; ++pick) {
      Key head = keys[0];
      int place = 0;
      MOEGRAPH_UNROLL
      for (int i = 1; i < N; ++i) {
        place = keys[i] > head ? i : place;
        head = std::max(head, keys[i]);
      }
      const int expert = index_in(warp_max(Rank{head} << 32 | rank_of(0, lane_id() * N + place)));
      if (pick == own_pick) kept = expert;
      MOEGRAPH_UNROLL
      for (int i = 0; i < N; ++i) keys[i] = expert - lane_id() * N == i ? kNoKey : keys[i];
    }
    return kept;
  }

 private:
  // Its branches would keep a run's scores apart anyway, and it is a hundred instructions long.
  MOEGRAPH_OUT_OF_LINE static float score_of(Scorer scorer, float logit) {
    return scorer.score(logit);
  }

  MOEGRAPH_DEVICE std::array<Key, N> eligible_keys(Floats values, int lanes_per_group) const {
    if (p_.ranks_by_score() && p_.scoring == Scoring::kSigmoid) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < N; ++i) values[i] += sigmoid_by_fma(logits_[i]);
    } else if (p_.ranks_by_score()) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < N; ++i) values[i] += score_of(scorer_, logits_[i]);
    }
    std::array<Key, N> keys;
    BestTwo best;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) {
      const ExpertKeys expert = keys_of_expert(p_, logits_[i], values[i]);
      keys[i] = expert.rank;
      best.add({expert.group});
    }
    const bool is_kept = p_.groups == 1 || is_group_kept(best, lanes_per_group);
    return is_kept && has_experts_ ? keys : std::array<Key, N>{};
  }

  // A group is `lanes` neighbours, and each brings its two best keys.
  MOEGRAPH_DEVICE bool is_group_kept(BestTwo own, int lanes) const {
    const int own_leader = lane_id() & -lanes;
    const Key worth = merge_best_two(own, lanes).worth(p_.group_score);
    int ahead = 0;
    for (int group = 0; group < p_.groups; ++group) {
      const Key other = __shfl_sync(kFullWarp, worth, group * lanes);
      ahead += other > worth || (other == worth && group * lanes < own_leader) ? 1 : 0;
    }
    return ahead < p_.top_groups;
  }

  const GateParams& p_;
  Floats logits_;
  bool has_experts_;
  Summary summary_;
  Scorer scorer_{};
};

}  // namespace moegraph::detail
