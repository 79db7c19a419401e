#pragma once

// The usual call of the gate, boiled down for a kernel. A row takes a few hundred instructions, so
// strides of 64 bits and a test for each option would double its cost. And a kernel waits for each
// 64 bytes of parameters when it first reads them: what the first load needs comes first.

#include <algorithm>
#include <cstdint>
#include <utility>

#include "gate/params.h"

namespace moegraph::detail {

struct DenseGate {
  enum Trait : unsigned {
    kMirror = 1 << 0,
    kSkip = 1 << 1,
    kMayPad = 1 << 2,
    kFlagsPadding = 1 << 3,
    kFloat32 = 1 << 4,  // the logits; bfloat16 if neither
    kFloat16 = 1 << 5,
    kBias = 1 << 6,
    kFloat32Bias = 1 << 7,
    kFloat16Bias = 1 << 8,
    kSoftmax = 1 << 9,  // the scores; sqrtsoftplus if neither
    kSigmoid = 1 << 10,
    kGroups = 1 << 11,
    kSumsGroups = 1 << 12,
    kNeedsTotal = 1 << 13,
    kNoQuickKeys = 1 << 14,
    kRenormalize = 1 << 15,
    kWideIds = 1 << 16,
    kTotals = 1 << 17,
    kPlain = 1 << 18,  // renormalised, with ids of 32 bits and no padding, shared experts or totals
  };

  const char* logits;
  const char* bias;
  const std::int32_t* device_count;
  unsigned row_bytes;
  std::uint16_t logit_bytes;
  std::uint16_t bias_bytes;
  int rows;
  int rows_per_block;
  int experts;
  unsigned traits;

  const std::uint8_t* is_padding;
  char* ids;
  float* weights;
  Status* status;
  int k;
  int picks;    // with the shared experts
  int columns;  // from one row of ids and weights to the next
  float scale;
  float shared_weight;
  int lanes_per_group;
  int top_groups;
  int host_count;

  std::int64_t* row_totals;
  std::int64_t* pick_totals;

  MOEGRAPH_HD bool has(unsigned any_of) const { return (traits & any_of) != 0; }
  MOEGRAPH_HD DType dtype() const {
    return has(kFloat32) ? DType::kFloat32 : has(kFloat16) ? DType::kFloat16 : DType::kBFloat16;
  }
  MOEGRAPH_HD DType bias_dtype() const {
    return has(kFloat32Bias)   ? DType::kFloat32
           : has(kFloat16Bias) ? DType::kFloat16
                               : DType::kBFloat16;
  }
  MOEGRAPH_HD Scoring scoring() const {
    return has(kSoftmax)   ? Scoring::kSoftmax
           : has(kSigmoid) ? Scoring::kSigmoid
                           : Scoring::kSqrtSoftplus;
  }
};

// Whether lanes can load runs of `run` floats as vectors.
inline bool has_dense_runs(const AnyStrided& floats, std::int64_t stride, std::int64_t row_stride,
                           int run) {
  const std::int64_t row_bytes = row_stride * size_of(floats.dtype);
  const std::int64_t offsets = reinterpret_cast<std::intptr_t>(floats.layout.data) | row_bytes;
  return floats.dtype != DType::kFloat64 && stride == 1 && offsets % std::min(2 * run, 16) == 0 &&
         std::in_range<unsigned>(row_bytes);
}

// Whether a DenseGate can stand for the call, if a lane takes `run` experts.
inline bool is_dense(const GateParams& p, int run) {
  const auto is_vector = [&](const auto& tensor) {
    return tensor.data == nullptr || tensor.row_stride == 1 || p.rows == 1;
  };
  const std::int64_t columns = p.weights.row_stride;
  const bool writes_rows =
      p.ids.layout.row_stride == columns && columns >= 0 &&
      std::in_range<int>((p.rows + kMaxPicks) * std::max<std::int64_t>(columns, 1)) &&
      (p.k + p.shared_experts == 1 ||
       (p.ids.layout.column_stride == 1 && p.weights.column_stride == 1));
  const bool counts_densely =
      !p.totals || (p.totals.rows.row_stride == 1 && p.totals.picks.row_stride == 1);
  return writes_rows && counts_densely && is_vector(p.status) && is_vector(p.mask.flags) &&
         !p.forced_ids &&
         has_dense_runs(p.logits, p.logits.layout.column_stride, p.logits.layout.row_stride, run) &&
         (!p.bias || has_dense_runs(p.bias, p.bias.layout.row_stride, 0, run));
}

inline DenseGate dense_gate(const GateParams& p, int run, int rows_per_block) {
  using enum DenseGate::Trait;
  const auto trait = [](DenseGate::Trait bit, bool holds) { return holds ? unsigned{bit} : 0U; };
  const bool softmax = p.scoring == Scoring::kSoftmax;
  const bool may_pad = p.mask.may_pad(p.rows);
  const bool wide_ids = p.ids.dtype == DType::kInt64;
  const bool is_plain =
      p.renormalize && !wide_ids && !may_pad && p.shared_experts == 0 && !p.totals;
  return {.logits = p.logits.layout.data,
          .bias = p.bias.layout.data,
          .device_count = p.mask.device_count,
          .row_bytes = static_cast<unsigned>(p.logits.layout.row_stride * size_of(p.logits.dtype)),
          .logit_bytes = static_cast<std::uint16_t>(size_of(p.logits.dtype)),
          .bias_bytes = static_cast<std::uint16_t>(size_of(p.bias.dtype)),
          .rows = static_cast<int>(p.rows),
          .rows_per_block = rows_per_block,
          .experts = p.experts,
          .traits = trait(kFloat32, p.logits.dtype == DType::kFloat32) |
                    trait(kFloat16, p.logits.dtype == DType::kFloat16) |
                    trait(kBias, static_cast<bool>(p.bias)) |
                    trait(kFloat32Bias, p.bias && p.bias.dtype == DType::kFloat32) |
                    trait(kFloat16Bias, p.bias && p.bias.dtype == DType::kFloat16) |
                    trait(kSoftmax, softmax) | trait(kSigmoid, p.scoring == Scoring::kSigmoid) |
                    trait(kGroups, p.groups > 1) | trait(kSumsGroups, p.sums_groups()) |
                    trait(kNeedsTotal, p.needs_total()) |
                    trait(kNoQuickKeys, p.bias ? softmax : p.sums_groups()) |
                    trait(kRenormalize, p.renormalize) |
                    trait(kFlagsPadding, p.mask.flags.data != nullptr) | trait(kMayPad, may_pad) |
                    trait(kMirror, p.pad == Pad::kMirror) | trait(kPlain, is_plain) |
                    trait(kSkip, p.pad == Pad::kSkip) | trait(kWideIds, wide_ids) |
                    trait(kTotals, static_cast<bool>(p.totals)),
          .is_padding = p.mask.flags.data,
          .ids = p.ids.layout.data,
          .weights = p.weights.data,
          .status = p.status.data,
          .k = p.k,
          .picks = p.k + p.shared_experts,
          .columns = static_cast<int>(p.weights.row_stride),
          .scale = p.scale,
          .shared_weight = p.shared_weight,
          .lanes_per_group = p.group_size() / run,
          .top_groups = p.top_groups,
          .host_count = static_cast<int>(std::clamp<std::int64_t>(p.mask.host_count, 0, p.rows)),
          .row_totals = p.totals.rows.data,
          .pick_totals = p.totals.picks.data};
}

}  // namespace moegraph::detail
