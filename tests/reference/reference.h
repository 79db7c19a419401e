#pragma once

// The operations as their definitions read: in double precision, by sorting, one row at a time.
// Nothing here comes from ops/ but the names of the options. Matrices are flat and row-major.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "moegraph/gate.h"
#include "moegraph/sample.h"

namespace moegraph::reference {

using Floats = std::vector<float>;
using Ints = std::vector<std::int64_t>;

// The status of a row that is not padded.
Status status_of(std::span<const float> logits);

// +Inf stands for the largest float32.
double capped(double value);

// 0 where float32 has no normal number for the result.
double flushed_exp(double x);

// Strictly better, with NaN below everything.
bool outranks(double a, double b);

struct GateSettings {
  std::int64_t experts = 1;
  std::int64_t k = 1;
  Scoring scoring = Scoring::kSoftmax;
  Floats bias;  // empty: none
  bool renormalize = true;
  float scale = 1.0F;
  std::int64_t groups = 1;
  std::optional<std::int64_t> top_groups;
  GroupScore group_score = GroupScore::kTop2;
  Ints forced_ids;  // empty: none
  Pad pad = Pad::kFirst;
};

struct Gated {
  Ints ids;
  Floats weights;
  Ints status;
};

// Ranks that involve a score depend on its last bits. Where two differ by no more than that, and
// only there, the order in `tie_breaker` (the ids under test) is followed.
Gated gate(const Floats& logits, const GateSettings& settings, const std::vector<bool>& padded,
           const Ints& tie_breaker);

struct AlignSettings {
  std::int64_t experts = 1;
  std::int64_t k = 1;
  std::int64_t block_size = 1;
  Ints expert_map;  // empty: none
  bool keep_dropped = false;
  Pad pad = Pad::kFirst;
  std::int64_t spare_blocks = 0;  // the length of sorted_ids beyond its capacity
  bool dropped_first = false;
};

struct Aligned {
  Ints sorted_ids, block_experts, total, counts, offsets, slots, invalid;
};

std::int64_t sorted_length(std::int64_t pairs, const AlignSettings& settings);
Aligned align(const Ints& ids, const AlignSettings& settings, const std::vector<bool>& padded);

Floats dispatch(const Floats& x, std::int64_t hidden, const Ints& sorted_ids, std::int64_t k);

// In float32, since the order and the precision of this sum are part of its definition.
Floats combine(const Floats& y, std::int64_t hidden, const Ints& slots, const Floats& weights,
               std::int64_t k);

struct Filter {
  float temperature = 1.0F;
  std::int64_t top_k = 0;
  float top_p = 1.0F;
  float min_p = 0.0F;
};

struct Kept {
  Ints tokens;  // best first
  std::vector<double> probabilities;
};

// What one row may draw. A positive `slack` moves the top-p and min-p thresholds by that share in
// favour of keeping, a negative one against: together they bracket what rounding may decide.
Kept kept(std::span<const float> logits, const Filter& filter, TopPOver over, double slack = 0);

}  // namespace moegraph::reference
