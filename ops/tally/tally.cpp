#include "moegraph/tally.h"

#include "common/checks.h"
#include "common/submit.h"
#include "tally/params.h"

namespace moegraph {
namespace detail {

Totals check_totals(const Checker& check, const Tally& totals, const Axis& experts) {
  static constexpr std::array kInt64Type{DType::kInt64};
  check.output("totals.rows", totals.rows, kInt64Type, {{"statuses", 4}});
  check.output("totals.picks", totals.picks, kInt64Type, {experts});
  check.output("totals.invalid", totals.invalid, kInt64Type, {{"one", 1}});
  return {Strided<std::int64_t>(totals.rows), Strided<std::int64_t>(totals.picks),
          static_cast<std::int64_t*>(totals.invalid.data)};
}

void run_on_cpu(const TallyParams& params, const Threads& /*threads*/) {
  for (std::int64_t row = 0; row < params.rows; ++row) {
    ++params.total(params.bin_of_row(row));
    for (int pick = 0; pick < params.k; ++pick) {
      const int bin = params.bin_of_pick(row, pick);
      if (bin != TallyParams::kNoBin) ++params.total(bin);
    }
  }
}

}  // namespace detail

void tally(const Tally& totals, const TensorView& status, const std::optional<TensorView>& ids,
           Stream stream) {
  const detail::Checker check("tally", stream.device());
  const detail::Totals checked = detail::check_totals(check, totals, {"E"});
  check.in_range("E", totals.picks.shape[0], ids ? 1 : 0, kMaxExperts);
  check.input("status", status, detail::kStatusType, {{"T"}});
  const std::int64_t rows = status.shape[0];
  if (ids) {
    check.input("ids", *ids, detail::kIdTypes, {{"T", rows}, {"k"}});
    check.in_range("k", ids->shape[1], 1, kMaxPicks);
  }
  const detail::TallyParams params{.status = detail::Strided<Status>(status),
                                   .ids = detail::AnyStrided(ids),
                                   .totals = checked,
                                   .rows = rows,
                                   .k = ids ? static_cast<int>(ids->shape[1]) : 0,
                                   .experts = static_cast<int>(totals.picks.shape[0])};
  if (rows > 0) detail::submit(params, stream);
}

}  // namespace moegraph
