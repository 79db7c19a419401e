#pragma once

#include <algorithm>
#include <cstdint>

#include "moegraph/detail/strided.h"
#include "moegraph/tally.h"

namespace moegraph::detail {

class Checker;
struct Axis;

// A checked Tally. One without rows stands for none.
struct Totals {
  Strided<std::int64_t> rows;
  Strided<std::int64_t> picks;
  std::int64_t* invalid = nullptr;

  MOEGRAPH_HD explicit operator bool() const { return rows.data != nullptr; }
};

// `experts` is the length that totals.picks must have.
Totals check_totals(const Checker& check, const Tally& totals, const Axis& experts);

// The totals are numbered as bins: the statuses, then the invalid ids, then the experts.
struct TallyParams {
  static constexpr int kInvalidBin = 4;
  static constexpr int kFirstExpertBin = 5;
  static constexpr int kNoBin = -1;

  Strided<Status> status;
  AnyStrided ids;
  Totals totals;
  std::int64_t rows;
  int k;
  int experts;

  MOEGRAPH_HD int bins() const { return kFirstExpertBin + experts; }

  MOEGRAPH_HD int bin_of_row(std::int64_t row) const {
    return static_cast<int>(std::min(status(row), Status::kEmpty));
  }

  MOEGRAPH_HD int bin_of_pick(std::int64_t row, int pick) const {
    if (status(row) == Status::kPadded) return kNoBin;
    const std::int64_t id = ids.integer(row, pick);
    if (id == -1) return kNoBin;
    return id >= 0 && id < experts ? kFirstExpertBin + static_cast<int>(id) : kInvalidBin;
  }

  MOEGRAPH_HD std::int64_t& total(int bin) const {
    if (bin < kInvalidBin) return totals.rows(bin);
    return bin == kInvalidBin ? *totals.invalid : totals.picks(bin - kFirstExpertBin);
  }
};

void run_on_cpu(const TallyParams& params, const Threads& threads);
void run_on_gpu(const TallyParams& params, Stream stream);

}  // namespace moegraph::detail
