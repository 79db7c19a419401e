#pragma once

#include <algorithm>
#include <cstdint>

#include "moegraph/detail/strided.h"
#include "moegraph/tally.h"

namespace moegraph::detail {

// The totals are numbered as bins: the statuses, then the invalid ids, then the experts.
struct TallyParams {
  static constexpr int kInvalidBin = 4;
  static constexpr int kFirstExpertBin = 5;
  static constexpr int kNoBin = -1;

  Strided<const std::uint8_t> status;
  AnyStrided ids;
  Strided<std::int64_t> row_totals;
  Strided<std::int64_t> pick_totals;
  std::int64_t* invalid_total;
  std::int64_t rows;
  int k;
  int experts;

  MOEGRAPH_HD int bins() const { return kFirstExpertBin + experts; }

  MOEGRAPH_HD int bin_of_row(std::int64_t row) const {
    return std::min<int>(status(row), static_cast<int>(Status::kEmpty));
  }

  MOEGRAPH_HD int bin_of_pick(std::int64_t row, int pick) const {
    if (status(row) == static_cast<std::uint8_t>(Status::kPadded)) return kNoBin;
    const std::int64_t id = ids.integer(row, pick);
    if (id == -1) return kNoBin;
    return id >= 0 && id < experts ? kFirstExpertBin + static_cast<int>(id) : kInvalidBin;
  }

  MOEGRAPH_HD std::int64_t& total(int bin) const {
    if (bin < kInvalidBin) return row_totals(bin);
    return bin == kInvalidBin ? *invalid_total : pick_totals(bin - kFirstExpertBin);
  }
};

void run_on_cpu(const TallyParams& params, const Threads& threads);
void run_on_gpu(const TallyParams& params, Stream stream);

}  // namespace moegraph::detail
