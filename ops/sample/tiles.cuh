#pragma once

#include <array>
#include <cstdint>

#include "run.cuh"
#include "sample/crew.cuh"

namespace moegraph::detail {

inline constexpr int kTokensPerLane = kTileSize / kWarpSize;
using LaneLogits = std::array<float, kTokensPerLane>;

// Walks a row. The crew's warps take tiles in turn, and a lane has the same run of each of them.
template <class T>
struct Tiles {
  const T* logits;
  std::int64_t stride;
  int vocabulary;
  int first;  // this warp's first tile
  int step;

  MOEGRAPH_DEVICE int count() const { return ceil_div(vocabulary, kTileSize); }
  MOEGRAPH_DEVICE float at(int token) const { return to_float(logits[token * stride]); }

  // The whole warp calls `visit(first_token, logits)` for each of its tiles, with `InFlight` loads
  // issued ahead. Past the vocabulary, logits are -Inf.
  template <int InFlight, class Visit>
  MOEGRAPH_DEVICE void for_each_run(const Visit& visit) const {
    MOEGRAPH_NO_UNROLL
    for (int tile = first; tile < count(); tile += InFlight * step) {
      std::array<Run<T, kTokensPerLane>, InFlight> runs;
      MOEGRAPH_UNROLL
      for (int i = 0; i < InFlight; ++i) {
        if (tile + i * step < count())
          runs[i].load(logits, stride, token_of(tile + i * step, lane_id()), vocabulary);
      }
      MOEGRAPH_UNROLL
      for (int i = 0; i < InFlight; ++i) {
        if (tile + i * step < count())
          visit(token_of(tile + i * step, lane_id()), runs[i].values());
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
      run.load(logits, stride, token, vocabulary);
      visit_run(prefix, token, run.values(), visit);
    }
  }

 private:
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
