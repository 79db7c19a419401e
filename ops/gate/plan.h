#pragma once

#include <algorithm>
#include <bit>

#include "gate/params.h"
#include "moegraph/detail/gpu.h"
#include "tuning.h"

namespace moegraph::detail {

inline constexpr int kGateMaxWarps = 4;

// How rows are laid over a warp.
struct GatePlan {
  int keys_per_lane;  // 4, 8 or 16 in registers; 0 keeps the row in shared memory
  int lanes_per_row;
  int words_per_row;  // of shared memory

  MOEGRAPH_HD int rows_per_warp() const { return kWarpSize / lanes_per_row; }
  int bytes_per_warp() const { return rows_per_warp() * words_per_row * 4; }
};

inline GatePlan plan_gate(const GateParams& p, const Tuning& tuning) {
  constexpr int kFewestLanes = 4;
  const int pick_words = 2 * p.k;
  const bool for_latency = p.rows <= tuning.gate_warp_per_row_up_to;
  GatePlan plan{0, kWarpSize, pick_words + p.experts + p.groups};
  for (const int keys : {4, 8, 16}) {
    const auto lanes = static_cast<int>(std::bit_ceil<unsigned>(ceil_div(p.experts, keys)));
    // A group is reduced by shuffles, so it must be a power of two of whole lanes.
    const bool groups_fit = p.groups == 1 || (p.group_size() % keys == 0 &&
                                              std::has_single_bit<unsigned>(p.group_size() / keys));
    if (lanes > kWarpSize || !groups_fit) continue;
    plan = {keys, for_latency ? kWarpSize : std::max(lanes, kFewestLanes), pick_words};
    if (for_latency || lanes <= kFewestLanes) break;
  }
  return plan;
}

inline LaunchShape gate_shape(const GatePlan& plan, std::int64_t rows, const Tuning& tuning) {
  const int warps = std::min(tuning.gate_warps, kMaxSharedBytes / plan.bytes_per_warp());
  return {.blocks = ceil_div<std::int64_t>(rows, std::int64_t{warps} * plan.rows_per_warp()),
          .threads = warps * kWarpSize,
          .shared_bytes = warps * plan.bytes_per_warp()};
}

}  // namespace moegraph::detail
