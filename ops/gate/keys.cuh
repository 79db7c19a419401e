#pragma once

// From logits to the integers that experts and groups are ranked by.

#include <array>

#include "common/row_reader.cuh"
#include "gate/params.h"

namespace moegraph::detail {

// The logits of a `source_of`. No source reads as -Inf, since a padded row is never touched.
template <int N>
MOEGRAPH_DEVICE RowReader<N> reader_of(const GateParams& p, std::int64_t source) {
  return {p.logits, std::max<std::int64_t>(source, 0), source < 0 ? 0 : p.experts};
}

struct ExpertKeys {
  Key rank;   // what the expert is picked by
  Key group;  // what it brings to its group's worth
};

MOEGRAPH_DEVICE ExpertKeys keys_of_expert(const GateParams& p, float logit, float biased_score) {
  const Key rank = key_of(p.bias ? biased_rank_value(logit, biased_score) : logit);
  return {rank, p.sums_groups() ? key_of(biased_score) : rank};
}

// Its branches would keep a run's scores apart anyway, and it is a hundred instructions long.
MOEGRAPH_OUT_OF_LINE static float call_sqrt_softplus(float logit) { return sqrt_softplus(logit); }

// One branch for the run, so that its scores are computed side by side.
template <std::size_t N>
MOEGRAPH_DEVICE void add_scores(std::array<float, N>& sums, const Scorer& scorer,
                                const std::array<float, N>& logits) {
  if (scorer.scoring == Scoring::kSigmoid) {
    MOEGRAPH_UNROLL
    for (std::size_t i = 0; i < N; ++i) sums[i] += sigmoid_by_fma(logits[i]);
  } else if (scorer.scoring == Scoring::kSoftmax) {
    MOEGRAPH_UNROLL
    for (std::size_t i = 0; i < N; ++i) sums[i] += scorer.score(logits[i]);
  } else {
    MOEGRAPH_UNROLL
    for (std::size_t i = 0; i < N; ++i) sums[i] += call_sqrt_softplus(logits[i]);
  }
}

// The rank keys of N experts from `first` on; their group keys join `best`, if groups count.
// `values` is their bias, or zeros.
template <std::size_t N>
MOEGRAPH_DEVICE std::array<Key, N> keys_of_run(const GateParams& p, const Scorer& scorer, int first,
                                               const std::array<float, N>& logits,
                                               std::array<float, N> values, BestTwo& best) {
  std::array<Key, N> keys{};
  if (first >= p.experts) return keys;
  if (p.ranks_by_score()) {
    add_scores(values, scorer, logits);
  } else {
    values = logits;
  }

  // Not finite if a factor is not. An overflow only takes the general path needlessly.
  float probe = 0.0F;
  MOEGRAPH_UNROLL
  for (std::size_t i = 0; i < N; ++i) probe = fmaf(logits[i], values[i], probe);
  if (is_finite(probe) && (p.bias || !p.sums_groups())) {
    MOEGRAPH_UNROLL
    for (std::size_t i = 0; i < N; ++i) keys[i] = key_of_finite(values[i]);
    if (p.groups == 1) return keys;
    MOEGRAPH_UNROLL
    for (std::size_t i = 0; i < N; ++i) best.add({keys[i]});
    return keys;
  }

  MOEGRAPH_UNROLL
  for (std::size_t i = 0; i < N; ++i) {
    const ExpertKeys expert = keys_of_expert(p, logits[i], values[i]);
    keys[i] = first + static_cast<int>(i) < p.experts ? expert.rank : kNoKey;
    best.add({expert.group});
  }
  return keys;
}

}  // namespace moegraph::detail
