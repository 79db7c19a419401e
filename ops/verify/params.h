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
  unsigned rows;

  // For a live row, DraftTree::kFirst, or its parent if its draft was drawn there. Else kNone.
  MOEGRAPH_HD int matching_parent(unsigned row) const {
    const std::int64_t draft = drafts.tokens(row);
    const int parent = drafts.parent_of(row);
    const bool is_live = status(row) != Status::kPadded;
    if (parent < 0) return is_live ? parent : DraftTree::kNone;
    const bool matches = draft == tokens(static_cast<unsigned>(parent));
    const bool has_token = status(static_cast<unsigned>(parent)) != Status::kEmpty;
    return is_live && matches && has_token ? parent : DraftTree::kNone;
  }
};

void run_on_cpu(const AcceptParams& params, const Threads& threads);
void run_on_gpu(const AcceptParams& params, Stream stream);

}  // namespace moegraph::detail
