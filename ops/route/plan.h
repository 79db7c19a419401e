#pragma once

#include <algorithm>

#include "align/plan.h"
#include "gate/plan.h"
#include "route/params.h"

namespace moegraph::detail {

struct RoutePlan {
  GatePlan gate;
  AlignPlan align;
};

inline RoutePlan plan_route(const RouteParams& p, const GpuTraits& gpu, const Tuning& tuning) {
  const GatePlan gate = plan_gate(p.gate, tuning);
  const int warps = std::min(kAlignMaxWarps, kMaxSharedBytes / gate.bytes_per_warp());
  const int limit =
      gpu.max_cluster_size > 1 ? tuning.route_cluster_up_to_rows : tuning.route_block_up_to_rows;
  AlignPlan align =
      plan_chunks(p.align, gpu, tuning, ceil_div(p.align.rows, warps * gate.rows_per_warp()), warps,
                  p.align.rows <= limit);
  // The two halves use the same shared memory in turn.
  align.shape.shared_bytes = std::max(align.shape.shared_bytes, warps * gate.bytes_per_warp());
  return {gate, align};
}

}  // namespace moegraph::detail
