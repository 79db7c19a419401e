#pragma once

#include <algorithm>
#include <bit>

#include "common/tuning.h"
#include "gate/params.h"
#include "moegraph/detail/gpu.h"

namespace moegraph::detail {

inline constexpr int kGateMaxWarps = 4;

// A lane's experts in a tournament, and the words that they take: the gap keeps lanes off each
// other's banks.
inline constexpr int kColumnKeys = 32;
inline constexpr int kColumnWords = kColumnKeys + 4;

// How rows are laid over a warp.
struct GatePlan {
  int keys_per_lane;  // 4, 8 or 16 are sorted in registers, 32 play a tournament, 0 are rescanned
  int lanes_per_row;
  int lanes_per_group;
  int key_words;   // of shared memory for a row's keys
  int pick_words;  // and for its picks

  int rows_per_warp() const { return kWarpSize / lanes_per_row; }
  int bytes_per_warp() const { return rows_per_warp() * (key_words + pick_words) * 4; }
};

// For latency a row gets a whole warp, and else as few lanes as can hold it.
inline GatePlan plan_gate(const GateParams& p, bool for_latency) {
  constexpr int kFewestLanes = 4;
  const int pick_words = 2 * p.k + 1;  // odd, for the banks again
  GatePlan plan{0, kWarpSize, 0, p.experts + p.groups, pick_words};
  for (const int keys : {4, 8, 16, kColumnKeys}) {
    const auto lanes = static_cast<int>(std::bit_ceil<unsigned>(ceil_div(p.experts, keys)));
    // A group is reduced by shuffles, so it must be a power of two of whole lanes.
    const bool groups_fit = p.groups == 1 || (p.group_size() % keys == 0 &&
                                              std::has_single_bit<unsigned>(p.group_size() / keys));
    if (lanes > (keys == kColumnKeys ? kWarpSize / 2 : kWarpSize) || !groups_fit) continue;
    const int width = for_latency ? kWarpSize : std::max(lanes, kFewestLanes);
    plan = {keys, width, p.group_size() / keys, keys == kColumnKeys ? width * kColumnWords : 0,
            pick_words};
    if (for_latency || lanes <= kFewestLanes) break;
  }
  return plan;
}

inline GatePlan plan_gate(const GateParams& p, const Tuning& tuning) {
  return plan_gate(p, p.rows <= tuning.gate_warp_per_row_up_to);
}

inline LaunchShape gate_shape(const GatePlan& plan, std::int64_t rows, const Tuning& tuning) {
  const int warps = std::min(tuning.gate_warps, kMaxSharedBytes / plan.bytes_per_warp());
  return {.blocks = ceil_div<std::int64_t>(rows, std::int64_t{warps} * plan.rows_per_warp()),
          .threads = warps * kWarpSize,
          .shared_bytes = warps * plan.bytes_per_warp()};
}

}  // namespace moegraph::detail
