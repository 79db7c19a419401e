#pragma once

#include <cstdint>
#include <optional>

#include "moegraph/align.h"
#include "moegraph/gate.h"

namespace moegraph {

struct RouteOptions {
  GateOptions gate;  // its padding and pad hold for the alignment too
  std::optional<TensorView> expert_map;
  bool keep_dropped = false;
  bool dropped_first = false;
};

// The same bits as gate then align, in one launch at decode sizes and two at prefill sizes.
// The alignment is of E + shared_experts experts.
void route(const TensorView& logits, std::int64_t k, std::int64_t block_size,
           const RouteOptions& options, const Gating& gating, const Alignment& alignment,
           const TensorView& workspace, Stream stream);

}  // namespace moegraph
