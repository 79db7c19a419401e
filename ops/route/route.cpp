#include "moegraph/route.h"

#include "common/checks.h"
#include "common/submit.h"
#include "route/params.h"

namespace moegraph {

void route(const TensorView& logits, std::int64_t k, std::int64_t block_size,
           const RouteOptions& options, const Gating& gating, const Alignment& alignment,
           const TensorView& workspace, Stream stream) {
  const detail::Checker check("route", stream.device());
  const detail::GateParams gate = detail::check_gate(check, logits, k, options.gate, gating);
  const AlignOptions align_options{options.expert_map, options.keep_dropped, options.gate.padding,
                                   options.gate.pad, options.dropped_first};
  const detail::AlignParams align =
      detail::check_align(check, gating.ids, gate.experts + gate.shared_experts, block_size,
                          align_options, alignment, workspace);
  detail::submit(detail::RouteParams{gate, align}, stream);
}

}  // namespace moegraph
