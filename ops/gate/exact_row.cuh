#pragma once

#include <algorithm>
#include <array>

#include "gate/group_lanes.cuh"
#include "math/summary.h"

namespace moegraph::detail {

// A row in a warp's registers, whatever its values: what quick keys fall back on. A lane has N
// consecutive experts, or none.
template <int N>
class ExactRow {
 public:
  using Floats = std::array<float, N>;

  MOEGRAPH_DEVICE ExactRow(const DenseGate& call, const Floats& logits)
      : d_(call), logits_(logits), has_experts_(lane_id() * N < call.experts) {
    summary_ = warp_summary(summary_of(logits));
    scorer_ = {d_.scoring(), {summary_.peak()}};
    if (!d_.has(kNeedsTotal)) return;
    Mass mass = 0;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) mass += scorer_.softmax.mass(logits[i]);
    scorer_.set_total(warp_sum<kPeakMassBits + 5>(has_experts_ ? mass : 0));
  }

  MOEGRAPH_DEVICE Status status() const { return summary_.status(); }
  MOEGRAPH_DEVICE const Scorer& scorer() const { return scorer_; }

  // An expert is popped once at most and the row has k or more, so the picks are distinct and in
  // range whatever the logits are. Returns the one that this lane asks for.
  MOEGRAPH_DEVICE int pick_best(const Floats& biases, int own_pick) const {
    std::array<Key, N> keys = eligible_keys(biases);
    int kept = 0;
    MOEGRAPH_NO_UNROLL
    for (int pick = 0; pick < d_.k; ++pick) {
      Key head = keys[0];
      MOEGRAPH_UNROLL
      for (int i = 1; i < N; ++i) head = std::max(head, keys[i]);
      int place = N - 1;
      MOEGRAPH_UNROLL
      for (int i = N - 2; i >= 0; --i) place = keys[i] == head ? i : place;
      const int expert = index_in(
          warp_max(Rank{head} << 32 | static_cast<Key>(rank_of(0, lane_id() * N + place))));
      if (pick == own_pick) kept = expert;
      MOEGRAPH_UNROLL
      for (int i = 0; i < N; ++i) keys[i] = expert - lane_id() * N == i ? kNoKey : keys[i];
    }
    return kept;
  }

 private:
  using enum DenseGate::Trait;

  // Its branches would keep a run's scores apart anyway, and it is a hundred instructions long.
  MOEGRAPH_OUT_OF_LINE static float score_of(Scorer scorer, float logit) {
    return scorer.score(logit);
  }

  MOEGRAPH_DEVICE std::array<Key, N> eligible_keys(Floats values) const {
    const bool ranks_by_score = d_.has(kBias | kSumsGroups);
    if (ranks_by_score && d_.has(kSigmoid)) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < N; ++i) values[i] += sigmoid_by_fma(logits_[i]);
    } else if (ranks_by_score) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < N; ++i) values[i] += score_of(scorer_, logits_[i]);
    }
    std::array<Key, N> keys;
    BestTwo best;
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) {
      const ExpertKeys expert =
          keys_of_expert(logits_[i], values[i], d_.has(kBias), d_.has(kSumsGroups));
      keys[i] = expert.rank;
      best.add({expert.group});
    }
    const bool is_kept = !d_.has(kGroups) || is_group_kept(best);
    MOEGRAPH_UNROLL
    for (int i = 0; i < N; ++i) keys[i] = is_kept && has_experts_ ? keys[i] : kNoKey;
    return keys;
  }

  MOEGRAPH_DEVICE bool is_group_kept(BestTwo own) const {
    const GroupLanes<N, 1> groups(d_);
    std::array best{own};
    groups.merge(best);
    const Key worth = best[0].worth(d_.has(kSumsGroups) ? GroupScore::kTop2 : GroupScore::kMax);
    const auto is_ahead = [](Key theirs, Key ours, bool is_earlier) {
      return is_earlier ? theirs >= ours : theirs > ours;
    };
    return groups.count({worth}, is_ahead)[0] < d_.top_groups;
  }

  const DenseGate& d_;
  Floats logits_;
  bool has_experts_;
  Summary summary_;
  Scorer scorer_{};
};

}  // namespace moegraph::detail
