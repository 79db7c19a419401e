#pragma once

// An edit is a token whose logit a list changes: the row's bias, or the drafts on its path. Edits
// are few, so each path works out their final logits once, and puts them in as it reads the row.

#include <algorithm>
#include <cstdint>

#include "moegraph/verify.h"
#include "sample/adjust.h"

namespace moegraph::detail {

struct BiasEntry {
  int token;  // -1 if the entry changes nothing
  float value;
};

MOEGRAPH_HD BiasEntry bias_entry(const SampleParams& p, std::int64_t row, int column) {
  const std::int64_t id = p.bias.ids.integer(row, column);
  const float value = p.bias.values.real(row, column);
  return {id >= 0 && id < p.vocabulary && value != 0.0F ? static_cast<int>(id) : -1, value};
}

// -Inf on either side wins, and a sum of finite numbers stays finite.
MOEGRAPH_HD float biased(float logit, float bias) {
  if (logit == -kInfinity || bias == -kInfinity) return -kInfinity;
  return is_finite(logit) && is_finite(bias) ? saturated(logit + bias) : logit + bias;
}

// Calls `visit(token)` for the drafts that lead to the row and are in the vocabulary. A padded row
// ends the path. Returns false if it is too long.
template <class Visit>
MOEGRAPH_HD bool for_each_draft_on_path(const SampleParams& p, unsigned row, const Visit& visit) {
  if (!p.drafts.parents) return true;
  MOEGRAPH_NO_UNROLL
  for (int depth = 0;; ++depth) {
    const std::int64_t draft = p.drafts.tokens(row);
    const int parent = p.drafts.parent_of(row);
    if (parent < 0 || p.mask.padded(row)) return true;
    if (depth == kMaxDraftDepth) return false;
    if (draft >= 0 && draft < p.vocabulary) visit(static_cast<int>(draft));
    row = parent;
  }
}

inline int most_edits(const SampleParams& p) {
  return p.bias.width + static_cast<int>(p.drafts.parents ? std::min(p.rows, kMaxDraftDepth) : 0);
}

}  // namespace moegraph::detail
