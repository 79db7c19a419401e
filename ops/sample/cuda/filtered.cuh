#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/run.cuh"
#include "sample/cuda/tiles.cuh"

namespace moegraph::detail {

template <class T>
MOEGRAPH_DEVICE void store_filtered(const SampleParams& p, int row, std::int64_t token,
                                    const LaneLogits& logits) {
  std::array<T, kTokensPerLane> elements;
  MOEGRAPH_UNROLL
  for (int i = 0; i < kTokensPerLane; ++i) elements[i] = stored_logit<T>(logits[i]);
  Run<T, kTokensPerLane>::store(elements, p.filtered.address<T>(row),
                                p.filtered.layout.column_stride, token, p.columns);
}

// Writes this thread's runs of filter_logits' result.
MOEGRAPH_OUT_OF_LINE static void write_filtered_runs(Tiles tiles, Rank last) {
  const SampleParams& p = *tiles.p;
  const Prefix prefix(last);
  MOEGRAPH_NO_UNROLL
  for (std::int64_t column = tiles.first; column < p.columns; column += tiles.step) {
    const auto token = static_cast<int>(std::min<std::int64_t>(column, p.vocabulary));
    LaneLogits logits = tiles.read_uncapped(token);
    MOEGRAPH_UNROLL
    for (int i = 0; i < kTokensPerLane; ++i) {
      if (!prefix.holds(logits[i], token + i)) logits[i] = -kInfinity;
    }
    if (p.filtered.dtype == DType::kBFloat16) {
      store_filtered<BFloat16>(p, tiles.row, column, logits);
    } else if (p.filtered.dtype == DType::kFloat16) {
      store_filtered<Float16>(p, tiles.row, column, logits);
    } else {
      store_filtered<float>(p, tiles.row, column, logits);
    }
  }
}

}  // namespace moegraph::detail
