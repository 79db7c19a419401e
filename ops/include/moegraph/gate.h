#pragma once

#include <cstdint>
#include <optional>

#include "moegraph/rows.h"
#include "moegraph/stream.h"
#include "moegraph/tally.h"

namespace moegraph {

enum class Scoring : std::uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

// What a group of experts is worth: its best rank value, or its two best scores with their bias.
enum class GroupScore : std::uint8_t { kMax, kTop2 };

struct GateOptions {
  Scoring scoring = Scoring::kSoftmax;
  std::optional<TensorView> bias;  // floating [E]; enters the ranking, never a weight
  bool renormalize = true;
  float scale = 1.0F;
  std::int64_t groups = 1;
  std::optional<std::int64_t> top_groups;  // all, if absent
  GroupScore group_score = GroupScore::kTop2;
  std::optional<TensorView> forced_ids;  // [T, k]; replaces the choice
  Padding padding;
  Pad pad = Pad::kFirst;
  // Every row also gets experts E, E + 1, ... in as many further columns, with this weight.
  std::int64_t shared_experts = 0;
  float shared_weight = 1.0F;
  std::optional<Tally> totals;  // gets what `tally` would add for the status and the k picks
};

struct Gating {
  TensorView ids;      // int32, uint32 or int64 [T, k + shared_experts]: distinct, best first
  TensorView weights;  // float32, of the same shape
  TensorView status;   // uint8 [T]
};

// Picks k experts for each row of `logits`: float32, float16 or bfloat16 [T, E].
void gate(const TensorView& logits, std::int64_t k, const GateOptions& options, const Gating& out,
          Stream stream);

}  // namespace moegraph
