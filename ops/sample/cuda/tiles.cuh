#pragma once

#include <array>
#include <cstdint>

#include "common/row_reader.cuh"
#include "math/summary.h"
#include "sample/adjust.h"
#include "sample/race.h"

namespace moegraph::detail {

inline constexpr int kTokensPerLane = kTileSize / kWarpSize;
using LaneReader = RowReader<kTokensPerLane>;
using LaneLogits = LaneReader::Floats;

// A run-time subscript would move the array to local memory.
template <class T, std::size_t N>
MOEGRAPH_DEVICE T select(std::array<T, N> values, int index) {
  T value = values[0];
  MOEGRAPH_UNROLL
  for (int i = 1; i < static_cast<int>(N); ++i) {
    const T other = values[i];
    value = index == i ? other : value;
  }
  return value;
}

// What a thread remembers of its runs, so that a search for the best tokens can skip most of them.
struct RunPeaks {
  float best = -kInfinity;
  float second = -kInfinity;  // of another run
  int best_run = 0;           // its first token

  MOEGRAPH_DEVICE void add(int token, float peak) {
    second = larger(second, peak > best ? best : peak);
    best_run = peak > best ? token : best_run;
    best = larger(best, peak);
  }
};

// Walks a row. Warps take tiles in turn, and a lane has the same run of each of them.
// Past the vocabulary, logits are -Inf.
struct Tiles {
  const SampleParams* p;
  LaneReader reader;
  int row;
  int first;          // token of this thread's first run
  int step;           // to its next
  int plain_end = 0;  // runs before it need only unpacking
  bool adjusts = false;
  RunPeaks peaks{};

  MOEGRAPH_DEVICE float at(int token) const {
    return adjusts ? adjusted_logit(*p, row, token, reader.at(token)) : reader.at(token);
  }

  // Capped, so that no pass has to test for +Inf.
  MOEGRAPH_DEVICE LaneLogits values(const LaneReader::Pending& run, int token) const {
    return token < plain_end ? reader.unpack(run)
                             : careful_values(*p, row, token, adjusts, true, run);
  }

  MOEGRAPH_DEVICE LaneLogits read_uncapped(int token) const {
    LaneReader::Pending run{};
    reader.load(run, token);
    if (token < reader.dense() && !adjusts) return reader.unpack(run);
    return careful_values(*p, row, token, adjusts, false, run);
  }

  // The one pass that must come from memory.
  MOEGRAPH_DEVICE Summary summarize() {
    bool has_nan = false;
    peaks = {};
    const auto add = [&](int token, const LaneLogits& logits) {
      const Summary run = summary_of(logits);
      peaks.add(token, run.largest);
      has_nan |= run.has_nan;
    };
    const int end = adjusts ? 0 : reader.dense();
    int token = 0;
    if (reader.holds(DType::kBFloat16)) {
      token = stream<8>(reader.known_as(DType::kBFloat16), end, add);
    } else if (reader.holds(DType::kFloat16)) {
      token = stream<8>(reader.known_as(DType::kFloat16), end, add);
    } else {
      token = stream<7>(reader.known_as(DType::kFloat32), end, add);
    }
    MOEGRAPH_NO_UNROLL
    for (; token < reader.size(); token += step) add(token, read_uncapped(token));
    return {peaks.best, has_nan};
  }

  // The warp calls `visit(first_token, logits)` once for each of its runs that reaches `value`, on
  // any lane. A lane with one such run reads only that one, and the warp shares out the runs of a
  // crowded lane, which has more. If many are crowded, each lane reads all its own.
  template <class Visit>
  MOEGRAPH_DEVICE void for_each_run_reaching(float value, const Visit& visit) const {
    const int end = reader.size();
    unsigned crowded = __ballot_sync(kFullWarp, peaks.second >= value);
    int token = peaks.best >= value && peaks.second < value ? peaks.best_run : end;
    int stride = end;
    if (__popc(crowded) > kWarpSize / 2 || __popc(crowded) * step >= end) {
      token = first;
      stride = step;
      crowded = 0;
    }
    LaneReader::Pending next{};
    const auto load_next = [&] {
      for (; token >= end && crowded != 0; crowded &= crowded - 1) {
        token = first + (lowest_bit(crowded) - lane_id()) * kTokensPerLane + lane_id() * step;
        stride = kWarpSize * step;
      }
      reader.load(next, token);
    };
    load_next();
    MOEGRAPH_NO_UNROLL
    while (token < end) {
      const int current = token;
      const LaneReader::Pending loaded = next;
      token += stride;
      load_next();
      const LaneLogits run = values(loaded, current);
      if (summary_of(run).largest >= value) visit(current, run);
    }
  }

  // The warp calls `visit(token, logit)` once for each of its tokens in `prefix`, on any lane.
  template <class Visit>
  MOEGRAPH_DEVICE void for_each_in(const Prefix& prefix, const Visit& visit) const {
    for_each_run_reaching(prefix.last_value, [&](int token, const LaneLogits& run) {
      unsigned held = 0;
      MOEGRAPH_UNROLL
      for (int i = 0; i < kTokensPerLane; ++i)
        held |= prefix.holds(run[i], token + i) ? 1U << i : 0;
      MOEGRAPH_NO_UNROLL
      for (; held != 0; held &= held - 1)
        visit(token + lowest_bit(held), select(run, lowest_bit(held)));
    });
  }

 private:
  // Visits this thread's runs before `end`, with many loads in flight, and returns its next.
  template <int InFlight, class Visit>
  MOEGRAPH_DEVICE int stream(const LaneReader& source, int end, const Visit& visit) const {
    int token = first;
    MOEGRAPH_NO_UNROLL
    while (token < end) {
      std::array<LaneReader::Pending, InFlight> runs{};
      MOEGRAPH_UNROLL
      for (int i = 0; i < InFlight; ++i) source.load(runs[i], token + i * step);
      MOEGRAPH_UNROLL
      for (int i = 0; i < InFlight; ++i) {
        if (token >= end) break;
        visit(token, source.unpack(runs[i]));
        token += step;
      }
    }
    return token;
  }

  MOEGRAPH_OUT_OF_LINE static float adjusted_logit(const SampleParams& p, int row, int token,
                                                   float logit) {
    const Adjuster adjuster(p, row);
    return adjuster.adjusted(logit, token, adjuster.changes_from(token), 0);
  }

  // Out of line, so that ordinary rows pay one branch and no registers for it.
  MOEGRAPH_OUT_OF_LINE static LaneLogits careful_values(const SampleParams& p, int row, int token,
                                                        bool adjusts, bool caps,
                                                        LaneReader::Pending pending) {
    static_assert(kTokensPerWord % kTokensPerLane == 0, "a run lies within one word of a mask");
    LaneLogits run = LaneReader(p.logits, row, p.vocabulary).values(pending, token);
    if (adjusts && token < p.vocabulary) {
      const Adjuster adjuster(p, row);
      const Adjuster::Changes changes = adjuster.changes_from(token);
      MOEGRAPH_NO_UNROLL
      for (unsigned seen = changes.seen % (1U << kTokensPerLane); seen != 0; seen &= seen - 1) {
        const int bit = lowest_bit(seen);
        const float logit = adjuster.adjusted(select(run, bit), token + bit, changes, bit);
        MOEGRAPH_UNROLL
        for (int i = 0; i < kTokensPerLane; ++i) run[i] = i == bit ? logit : run[i];
      }
      MOEGRAPH_UNROLL
      for (int i = 0; i < kTokensPerLane; ++i)
        run[i] = (changes.banned >> i & 1U) != 0 ? -kInfinity : run[i];
    }
    MOEGRAPH_UNROLL
    for (int i = 0; i < kTokensPerLane; ++i) run[i] = caps ? capped(run[i]) : run[i];
    return run;
  }
};

}  // namespace moegraph::detail
