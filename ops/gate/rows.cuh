#pragma once

// The gate as a device function, for its own kernel and for route's.

#include <cstdint>
#include <type_traits>

#include "gate/plan.h"
#include "gate/register_row.cuh"
#include "gate/shared_row.cuh"

namespace moegraph::detail {

// Gates `row`. A team that is not `active` only keeps step with its warp.
template <class Row>
MOEGRAPH_DEVICE void gate_row(const GateParams& p, Team team, std::int64_t row, bool active,
                              Key* scratch) {
  auto* picks = reinterpret_cast<int*>(scratch);
  auto* numerators = reinterpret_cast<float*>(picks + p.k);
  const std::int64_t source = active ? p.source_of(row) : -1;
  const Row logits(p, team, source, reinterpret_cast<Key*>(numerators + p.k));

  Summary summary;
  logits.for_each_own_logit([&](float logit) { summary.add(logit); });
  summary = team.merge(summary);
  Status found = summary.status();

  Scorer scorer{p.scoring, {summary.peak()}};
  if (p.needs_total()) {
    Mass mass = 0;
    logits.for_each_own_logit([&](float logit) { mass += scorer.softmax.mass(logit); });
    scorer.set_total(warp_sum(mass, team.width));
  }

  if (p.forced_ids) {
    bool valid = true;
    for (int pick = team.lane(); pick < p.k; pick += team.width) {
      valid = valid && source >= 0 && p.is_forced_id_valid(source, pick);
      picks[pick] = valid ? static_cast<int>(p.forced_ids.integer(source, pick)) : pick;
    }
    if (team.ballot(!valid) != 0) found = Status::kEmpty;
  } else {
    logits.pick_best(scorer, picks);
  }
  __syncwarp();

  for (int pick = team.lane(); pick < p.k; pick += team.width) {
    numerators[pick] =
        found == Status::kEmpty ? 0.0F : scorer.numerator(p.logits.real(source, picks[pick]));
  }
  __syncwarp();

  const float divisor = p.divisor(scorer, numerators);
  for (int pick = team.lane(); active && pick < p.k; pick += team.width) {
    p.write_pick(row, pick, source != row, found, picks[pick], numerators[pick], divisor);
  }
  __syncwarp();  // the next row reuses the scratch
}

// The block gates rows [begin, end), with plan.bytes_per_warp() of shared memory for each warp.
template <class Row>
MOEGRAPH_DEVICE void gate_rows(const GateParams& p, const GatePlan& plan, std::int64_t begin,
                               std::int64_t end) {
  const Team team{plan.lanes_per_row};
  const int team_in_warp = lane_id() / team.width;
  const int first_team = warp_id() * plan.rows_per_warp();
  const int teams = block_warps() * plan.rows_per_warp();
  const int scratch_offset = (first_team + team_in_warp) * plan.words_per_row;
  Key* scratch = reinterpret_cast<Key*>(shared_memory()) + scratch_offset;
  for (std::int64_t first = begin + first_team; first < end; first += teams) {
    gate_row<Row>(p, team, first + team_in_warp, first + team_in_warp < end, scratch);
  }
}

// Calls `visit` with the type of row that the plan names.
template <class Visit>
void with_row_type(const GatePlan& plan, const Visit& visit) {
  switch (plan.keys_per_lane) {
    case 4:
      return visit(std::type_identity<RegisterRow<4>>());
    case 8:
      return visit(std::type_identity<RegisterRow<8>>());
    case 16:
      return visit(std::type_identity<RegisterRow<16>>());
    default:
      return visit(std::type_identity<SharedRow>());
  }
}

}  // namespace moegraph::detail
