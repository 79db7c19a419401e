#pragma once

#include <cstdint>
#include <optional>

#include "common/row_mask.h"
#include "moegraph/detail/strided.h"
#include "moegraph/history.h"

namespace moegraph::detail {

class Checker;

inline constexpr int kTokensPerWord = 32;  // of a packed token mask

// A checked History, with the request of each row. One of size 0 stands for none.
struct HistoryView {
  Strided<std::uint32_t> seen;
  Strided<std::uint32_t> counts;
  AnyStrided requests;
  std::int64_t size = 0;
  std::int64_t vocabulary = 0;

  // -1 for none.
  MOEGRAPH_HD std::int64_t request_of(std::int64_t row) const {
    const std::int64_t request = requests ? requests.integer(row) : row;
    return request >= 0 && request < size ? request : -1;
  }
};

HistoryView check_history(const Checker& check, const History& history,
                          const std::optional<TensorView>& requests, std::int64_t rows,
                          std::int64_t least_vocabulary);

struct RememberParams {
  HistoryView history;
  AnyStrided tokens;
  RowMask mask;
  std::int64_t rows;
  bool prompt;

  // Calls `set_bit(word, bit)` and `count(cell)`. Both commute, so rows can go in any order.
  template <class SetBit, class Count>
  MOEGRAPH_DEVICE void remember(std::int64_t row, const SetBit& set_bit, const Count& count) const {
    if (mask.padded(row)) return;
    const std::int64_t request = history.request_of(row);
    const std::int64_t token = tokens.integer(row);
    if (request < 0 || token < 0 || token >= history.vocabulary) return;
    set_bit(history.seen(request, token / kTokensPerWord), 1U << token % kTokensPerWord);
    if (!prompt) count(history.counts(request, token));
  }
};

void run_on_cpu(const RememberParams& params, const Threads& threads);
void run_on_gpu(const RememberParams& params, Stream stream);

}  // namespace moegraph::detail
