#include "moegraph/gate.h"

#include <cmath>

#include "common/checks.h"
#include "common/submit.h"
#include "gate/params.h"

namespace moegraph {
namespace detail {
namespace {

void check_groups(const Checker& check, const GateOptions& options, std::int64_t experts,
                  std::int64_t k) {
  check.in_range("groups", options.groups, 1, experts);
  if (experts % options.groups != 0) {
    check.fail("groups is {}; expected a divisor of the {} experts", options.groups, experts);
  }
  const std::int64_t size = experts / options.groups;
  const std::int64_t kept = options.top_groups.value_or(options.groups);
  check.in_range("top_groups", kept, 1, options.groups);
  if (kept * size < k) {
    check.fail("top_groups is {}, which keeps {} experts; expected at least k={}", kept,
               kept * size, k);
  }
  if (options.groups > 1 && size == 1 && options.group_score == GroupScore::kTop2) {
    check.fail("group_score is 'top2' with {} groups of one expert; expected 'max'",
               options.groups);
  }
}

}  // namespace

GateParams check_gate(const Checker& check, const TensorView& logits, std::int64_t k,
                      const GateOptions& options, const Gating& out) {
  check.input("logits", logits, kActivationTypes, {{"T"}, {"E"}});
  const Axis rows{"T", logits.shape[0]};
  const Axis picks{"k", k};
  const std::int64_t experts = logits.shape[1];
  check.in_range("E, the number of experts in logits,", experts, 1, kMaxExperts);
  check.in_range("k", k, 1, std::min(experts, kMaxPicks));
  check_groups(check, options, experts, k);
  if (std::isnan(options.scale) || std::abs(options.scale) > 0x1p63F) {
    check.fail("scale is {}; expected a finite value of size 2^63 at most", options.scale);
  }
  check.in_range("shared_experts", options.shared_experts, 0,
                 std::min(kMaxPicks - k, kMaxExperts - experts));
  if (!std::isfinite(options.shared_weight)) {
    check.fail("shared_weight is {}; expected a finite value", options.shared_weight);
  }
  if (options.bias) check.input("bias", *options.bias, kRealTypes, {{"E", experts}});
  if (options.forced_ids) check.input("forced_ids", *options.forced_ids, kIdTypes, {rows, picks});
  const RowMask mask = check_padding(check, options.padding, rows.size);

  const Axis columns =
      options.shared_experts > 0 ? Axis{"k+shared_experts", k + options.shared_experts} : picks;
  check.output("ids (index_dtype)", out.ids, kIdTypes, {rows, columns});
  check.output("weights", out.weights, kFloat32Type, {rows, columns});
  check.output("status", out.status, kStatusType, {rows});
  if (options.pad == Pad::kSkip && out.ids.dtype == DType::kUInt32) {
    check.fail("ids (index_dtype) has dtype uint32; pad='skip' expects int32 or int64, for -1");
  }

  const bool drops_groups = options.top_groups.value_or(options.groups) < options.groups;
  return {
      .logits = AnyStrided(logits),
      .bias = AnyStrided(options.bias),
      .forced_ids = AnyStrided(options.forced_ids),
      .mask = mask,
      .ids = AnyStrided(out.ids),
      .weights = Strided<float>(out.weights),
      .status = Strided<Status>(out.status),
      .totals = options.totals ? check_totals(check, *options.totals, {"E", experts}) : Totals{},
      .rows = rows.size,
      .experts = static_cast<int>(experts),
      .k = static_cast<int>(k),
      .groups = drops_groups ? static_cast<int>(options.groups) : 1,
      .top_groups = drops_groups ? static_cast<int>(options.top_groups.value_or(1)) : 1,
      .shared_experts = static_cast<int>(options.shared_experts),
      .shared_weight = options.shared_weight + 0.0F,
      .scale = options.scale,
      .scoring = options.scoring,
      .group_score = options.group_score,
      .pad = options.pad,
      .renormalize = options.renormalize,
  };
}

}  // namespace detail

void gate(const TensorView& logits, std::int64_t k, const GateOptions& options, const Gating& out,
          Stream stream) {
  const detail::Checker check("gate", stream.device());
  const detail::GateParams params = detail::check_gate(check, logits, k, options, out);
  if (params.rows > 0) detail::submit(params, stream);
}

}  // namespace moegraph
