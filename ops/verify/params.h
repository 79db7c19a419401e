#pragma once

// The second half of verify: which rows are accepted, once each has its token.

#include <cstdint>

#include "sample/params.h"

namespace moegraph::detail {

struct AcceptParams {
  DraftTree drafts;
  Strided<std::int64_t> tokens;
  Strided<Status> status;
  Strided<std::uint8_t> accepted;
  std::int64_t rows;

  MOEGRAPH_HD bool is_live_first(std::int64_t row) const {
    const bool is_live = status(row) != Status::kPadded;
    return drafts.parents.integer(row) == -1 && is_live;
  }

  // The parent, if the row is live and its draft is what was drawn there. Else -1.
  MOEGRAPH_HD int matching_parent(std::int64_t row) const {
    const std::int64_t draft = drafts.tokens.integer(row);
    const int parent = drafts.parent_of(row);
    if (parent < 0 || status(row) == Status::kPadded) return -1;
    const bool matches = draft == tokens(parent);
    return status(parent) != Status::kEmpty && matches ? parent : -1;
  }
};

void run_on_cpu(const AcceptParams& params, const Threads& threads);
void run_on_gpu(const AcceptParams& params, Stream stream);

}  // namespace moegraph::detail
