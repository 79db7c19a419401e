#pragma once

// The gate as a device function, for its own kernel and for route's.

#include <cstdint>
#include <type_traits>

#include "gate/plan.h"
#include "gate/register_row.cuh"
#include "gate/shared_row.cuh"
#include "gate/tournament_row.cuh"

namespace moegraph::detail {

// Gates `row`. Lanes that are not `active` only keep step with their warp.
template <class Row>
MOEGRAPH_DEVICE void gate_row(const GateParams& p, const GatePlan& plan, std::int64_t row,
                              bool active, Key* keys, int* picks) {
  const RowLanes lanes = Row::row_lanes(plan);
  auto* numerators = reinterpret_cast<float*>(picks + p.k);
  const std::int64_t source = p.source_of(row);
  Row logits(p, plan, source, keys);

  const Summary summary = lanes.merge(logits.own_summary());
  Status found = source < 0 ? Status::kEmpty : summary.status();

  Scorer scorer{p.scoring, {summary.peak()}};
  if (p.needs_total()) scorer.set_total(warp_sum(logits.own_mass(scorer.softmax), lanes.width));

  if (p.forced_ids) {
    bool valid = true;
    MOEGRAPH_NO_UNROLL
    for (int pick = lanes.lane(); pick < p.k; pick += lanes.width) {
      valid = valid && source >= 0 && p.is_forced_id_valid(source, pick);
      picks[pick] = valid ? static_cast<int>(p.forced_ids.integer(source, pick)) : pick;
    }
    if (lanes.ballot(!valid) != 0) found = Status::kEmpty;
  } else {
    logits.pick_best(scorer, picks);
  }
  __syncwarp();

  MOEGRAPH_NO_UNROLL
  for (int pick = lanes.lane(); pick < p.k; pick += lanes.width) {
    numerators[pick] = found == Status::kEmpty ? 0.0F : scorer.numerator(logits.logit(picks[pick]));
  }
  __syncwarp();

  const float divisor = p.divisor(scorer, numerators);
  MOEGRAPH_NO_UNROLL
  for (int pick = lanes.lane(); active && pick < p.k; pick += lanes.width) {
    p.write_pick(row, pick, source != row, found, picks[pick], numerators[pick], divisor);
    if (!p.totals) continue;
    if (source == row)
      add_atomically(p.totals.picks(found == Status::kEmpty ? pick : picks[pick]), 1);
    if (pick == 0)
      add_atomically(p.totals.rows(static_cast<int>(source == row ? found : Status::kPadded)), 1);
  }
  MOEGRAPH_NO_UNROLL
  for (int shared = lanes.lane(); active && shared < p.shared_experts; shared += lanes.width) {
    p.write_shared(row, shared, source != row);
  }
  __syncwarp();  // the next row reuses the scratch
}

// The block gates as many rows as it has lanes for, from `begin` on and before `end`, with
// plan.bytes_per_warp() of shared memory for each warp. Returns the next row.
template <class Row>
MOEGRAPH_DEVICE std::int64_t gate_rows(const GateParams& p, const GatePlan& plan,
                                       std::int64_t begin, std::int64_t end) {
  const int log_width = lowest_bit(Row::row_lanes(plan).width);
  const int slot = thread_id() >> log_width;
  const int rows_per_block = block_size() >> log_width;
  Key* scratch = reinterpret_cast<Key*>(shared_memory());
  const int keys = slot * plan.key_words;
  const int picks = rows_per_block * plan.key_words + slot * plan.pick_words;
  const std::int64_t row = begin + slot;
  if (row - (lane_id() >> log_width) < end) {
    gate_row<Row>(p, plan, std::min(row, end - 1), row < end, scratch + keys,
                  reinterpret_cast<int*>(scratch + picks));
  }
  return begin + rows_per_block;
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
    case kColumnKeys:
      if (plan.lanes_per_row == 4) return visit(std::type_identity<TournamentRow<4>>());
      if (plan.lanes_per_row == 8) return visit(std::type_identity<TournamentRow<8>>());
      return visit(std::type_identity<TournamentRow<16>>());
    default:
      return visit(std::type_identity<SharedRow>());
  }
}

}  // namespace moegraph::detail
