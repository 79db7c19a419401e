#pragma once

#include <array>
#include <cstdint>

#include "run.cuh"
#include "sample/adjust.h"
#include "sample/crew.cuh"

namespace moegraph::detail {

inline constexpr int kTokensPerLane = kTileSize / kWarpSize;
using LaneLogits = std::array<float, kTokensPerLane>;

// Out of line, so that rows without masks and penalties pay one branch and no registers for them.
template <std::size_t N>
MOEGRAPH_OUT_OF_LINE std::array<float, N> adjust_run(const SampleParams& p, std::int64_t row,
                                                     int first, std::array<float, N> run) {
  static_assert(kTokensPerWord % N == 0, "an aligned run lies within one word of a mask");
  if (first >= p.vocabulary) return run;
  const Adjuster adjuster(p, row);
  const Adjuster::Changes changes = adjuster.changes_from(first);
  if (((changes.banned | changes.seen) & ((1U << N) - 1)) == 0) return run;
  MOEGRAPH_UNROLL
  for (int i = 0; i < static_cast<int>(N); ++i)
    run[i] = adjuster.adjusted(run[i], first + i, changes, i);
  return run;
}

// Walks a row. The crew's warps take tiles in turn, and a lane has the same run of each of them.
template <class T>
struct Tiles {
  const SampleParams& p;
  int row;
  int first;  // this warp's first tile
  int step;
  bool adjusted = false;

  MOEGRAPH_DEVICE int count() const { return ceil_div(p.vocabulary, kTileSize); }
  MOEGRAPH_DEVICE float at(int token) const {
    const std::array<float, 1> logit{to_float(*p.logits.address<T>(row, token))};
    return (adjusted ? adjust_run(p, row, token, logit) : logit)[0];
  }

  // The whole warp calls `visit(first_token, logits)` for each of its tiles, with `InFlight` loads
  // issued ahead. Past the vocabulary, logits are -Inf.
  template <int InFlight, class Visit>
  MOEGRAPH_DEVICE void for_each_run(const Visit& visit) const {
    MOEGRAPH_NO_UNROLL
    for (int tile = first; tile < count(); tile += InFlight * step) {
      std::array<Run<T, kTokensPerLane>, InFlight> runs;
      MOEGRAPH_UNROLL
      for (int i = 0; i < InFlight; ++i) {
        if (tile + i * step < count()) load(runs[i], token_of(tile + i * step, lane_id()));
      }
      MOEGRAPH_UNROLL
      for (int i = 0; i < InFlight; ++i) {
        const int token = token_of(tile + i * step, lane_id());
        if (tile + i * step < count()) visit(token, values(runs[i], token));
      }
    }
  }

  // Calls `visit(token, logit)` for this thread's tokens in `prefix`.
  template <class Visit>
  MOEGRAPH_DEVICE void for_each_in(const Prefix& prefix, const Visit& visit) const {
    for_each_run<1>(
        [&](int token, const LaneLogits& run) { visit_run(prefix, token, run, visit); });
  }

  // The same for the warp's tokens, reading only those of lanes whose peak reaches the prefix, with
  // that work spread over all lanes.
  template <class Visit>
  MOEGRAPH_DEVICE void revisit(const Prefix& prefix, float own_peak, const Visit& visit) const {
    const unsigned hot = __ballot_sync(kFullWarp, own_peak >= prefix.last_value);
    const int lanes = __popc(hot);
    const int runs = lanes * ceil_div(count() - first, step);
    MOEGRAPH_NO_UNROLL
    for (int i = lane_id(); i < runs; i += kWarpSize) {
      const int token =
          token_of(first + i / lanes * step, static_cast<int>(__fns(hot, 0, i % lanes + 1)));
      Run<T, kTokensPerLane> run;
      load(run, token);
      visit_run(prefix, token, values(run, token), visit);
    }
  }

 private:
  MOEGRAPH_DEVICE void load(Run<T, kTokensPerLane>& run, int token) const {
    run.load(p.logits.address<T>(row), p.logits.layout.column_stride, token, p.vocabulary);
  }

  MOEGRAPH_DEVICE LaneLogits values(const Run<T, kTokensPerLane>& run, int token) const {
    return adjusted ? adjust_run(p, row, token, run.values()) : run.values();
  }

  MOEGRAPH_DEVICE static int token_of(int tile, int lane) {
    return tile * kTileSize + lane * kTokensPerLane;
  }

  template <class Visit>
  MOEGRAPH_DEVICE static void visit_run(const Prefix& prefix, int token, const LaneLogits& run,
                                        const Visit& visit) {
    MOEGRAPH_UNROLL
    for (int i = 0; i < kTokensPerLane; ++i) {
      if (prefix.holds(run[i], token + i)) visit(token + i, run[i]);
    }
  }
};

}  // namespace moegraph::detail
