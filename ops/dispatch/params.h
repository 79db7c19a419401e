#pragma once

// Checked calls of dispatch and combine. An alignment is data like any other: an entry out of
// range counts as filler, or as dropped.

#include <cstdint>

#include "moegraph/detail/strided.h"
#include "moegraph/stream.h"

namespace moegraph::detail {

struct DispatchParams {
  AnyStrided x;
  AnyStrided out;
  Strided<const std::int32_t> sorted_ids;
  std::int64_t slots;
  std::int64_t pairs;
  std::int64_t width;
  int k;
  int element_bytes;

  // The row of x that goes to `slot`, or -1 for filler.
  MOEGRAPH_HD std::int64_t source_of(std::int64_t slot) const {
    const std::int32_t pair = sorted_ids(slot);
    return pair >= 0 && pair < pairs ? pair / k : -1;
  }
};

struct CombineParams {
  AnyStrided y;
  AnyStrided out;
  Strided<const std::int32_t> slots;
  Strided<const float> weights;
  std::int64_t rows;
  std::int64_t y_rows;
  std::int64_t width;
  int k;

  // The row of y that holds a pick, or -1 if it was dropped.
  MOEGRAPH_HD std::int64_t source_of(std::int64_t row, int pick) const {
    const std::int32_t slot = slots(row, pick);
    return slot >= 0 && slot < y_rows ? slot : -1;
  }
};

void run_on_cpu(const DispatchParams& params, const Threads& threads);
void run_on_gpu(const DispatchParams& params, Stream stream);
void run_on_cpu(const CombineParams& params, const Threads& threads);
void run_on_gpu(const CombineParams& params, Stream stream);

}  // namespace moegraph::detail
