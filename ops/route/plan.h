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
  const bool one_launch =
      p.align.rows <=
      (gpu.max_cluster_size > 1 ? tuning.route_cluster_up_to_rows : tuning.route_block_up_to_rows);
  // A warp a row is quickest only while no warp has to take a second.
  const int warp_per_row_up_to =
      std::min(tuning.gate_warp_per_row_up_to,
               most_chunks(p.align, gpu, tuning, one_launch) * kAlignMaxWarps);
  const GatePlan gate = plan_gate(p.gate, p.align.rows <= warp_per_row_up_to);
  const int warps = std::min(kAlignMaxWarps, kMaxSharedBytes / gate.bytes_per_warp());
  // A tournament is a long run of instructions, so it takes all the blocks that it can get.
  const int gating_warps =
      gate.keys_per_lane == kColumnKeys ? 1 : std::min(warps, tuning.route_warps_per_block);
  AlignPlan align =
      plan_chunks(p.align, gpu, tuning, ceil_div(p.align.rows, gating_warps * gate.rows_per_warp()),
                  warps, one_launch);
  // The two halves use the same shared memory in turn.
  align.shape.shared_bytes = std::max(align.shape.shared_bytes, warps * gate.bytes_per_warp());
  return {gate, align};
}

}  // namespace moegraph::detail
