#pragma once

#include <algorithm>

#include "align/plan.h"
#include "gate/plan.h"
#include "route/params.h"

namespace moegraph::detail {

// What the general kernel is built for, besides a row in shared memory. More would spill.
constexpr int general_rows_per_warp(int experts_per_lane) { return experts_per_lane < 16 ? 2 : 1; }

struct RoutePlan {
  // Each warp gates once, and aligns the picks that its lanes still hold. Else warps gate in turns,
  // and the block reads the ids back.
  bool keeps_ids;
  int gating_warps;
  GatePlan gate;
  AlignPlan align;
  AlignPlan finish;  // the second launch, if there is one

  // In words. Where ids are read back, the gate is done with shared memory before the counts come.
  int scratch_offset(const RouteParams& p) const {
    return keeps_ids ? round_up(align.shape(p.align).shared_bytes / 4, 4) : 0;
  }

  LaunchShape shape(const RouteParams& p) const {
    LaunchShape shape = align.shape(p.align);
    shape.shared_bytes =
        std::max(shape.shared_bytes, (scratch_offset(p) + gating_warps * gate.words_per_warp) * 4);
    return shape;
  }
};

inline RoutePlan plan_route(const RouteParams& p, const GpuTraits& gpu, const Tuning& tuning) {
  const bool one_launch =
      p.align.rows <=
      (gpu.max_cluster_size > 1 ? tuning.route_cluster_up_to_rows : tuning.route_block_up_to_rows);
  const int wanted = ceil_div(p.align.rows, tuning.route_rows_per_block);
  AlignPlan chunks =
      plan_chunks(p.align, count_chunks(p.align, gpu, tuning, wanted, one_launch), one_launch);
  // A row names an expert once, unless a map joins two. The count of dropped pairs can overflow,
  // but only keep_dropped reads it.
  if (!p.align.expert_map && !p.align.keep_dropped)
    chunks.count_bytes = bytes_to_hold(chunks.rows_per_chunk);

  GatePlan gate = plan_gate(p.gate, ceil_div(chunks.rows_per_chunk, tuning.route_warps_per_block));
  const int warps = std::max(ceil_div(chunks.rows_per_chunk, gate.rows_per_warp), 1);
  if (gate.in_registers() && warps <= kMaxPairWarps && has_dense_layout(p.align)) {
    AlignPlan first = plan_chunks(p.align, chunks.chunks, one_launch, warps);
    first.count_bytes = chunks.count_bytes;
    return {true, warps, gate, first, chunks};
  }
  const int rows_per_warp = general_rows_per_warp(gate.experts_per_lane);
  gate = plan_gate(p.gate, rows_per_warp);
  if (gate.rows_per_warp != rows_per_warp) gate = plan_shared_row(p.gate);
  return {false, std::min(gate.most_warps(), chunks.warps), gate, chunks, chunks};
}

}  // namespace moegraph::detail
