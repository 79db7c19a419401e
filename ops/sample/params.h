#pragma once

// A checked call of sample or filter_logits.

#include <cstdint>
#include <type_traits>

#include "common/row_mask.h"
#include "history/params.h"
#include "moegraph/detail/strided.h"
#include "moegraph/sample.h"

namespace moegraph::detail {

template <class T>
struct PerRow {
  T scalar{};
  AnyStrided tensor;

  MOEGRAPH_HD T operator()(std::int64_t row) const {
    if (!tensor) return scalar;
    if constexpr (std::is_floating_point_v<T>) {
      return tensor.real(row);
    } else {
      return tensor.integer(row);
    }
  }
};

struct SampleParams {
  AnyStrided logits;
  std::int64_t rows;
  std::int64_t columns;
  int vocabulary;
  TopPOver top_p_over;
  PerRow<float> temperature, top_p, min_p;
  PerRow<std::int64_t> top_k;
  Strided<const std::uint32_t> allowed;
  HistoryView history;
  PerRow<float> repetition_penalty, frequency_penalty, presence_penalty;

  // For sample.
  PerRow<std::int64_t> seeds, positions;
  RowMask mask;
  Strided<std::int64_t> tokens;
  Strided<Status> status;
  Strided<float> logprobs;
  LogprobsOf logprobs_of;

  // For filter_logits.
  AnyStrided filtered;

  MOEGRAPH_HD bool adjusts() const { return allowed.data != nullptr || history.size > 0; }
};

void run_on_cpu(const SampleParams& params, const Threads& threads);
void run_on_gpu(const SampleParams& params, Stream stream);

}  // namespace moegraph::detail
