#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "align/dense.h"
#include "common/divisor.h"
#include "common/tuning.h"
#include "moegraph/detail/gpu.h"

namespace moegraph::detail {

inline constexpr int kMaxPairWarps = 16;
inline constexpr int kAlignMaxWarps = 20;

// In shared memory a column's counts lie in vectors of this many warps.
inline constexpr int kWarpsPerVector = 4;

// A warp lays out a run of 32 columns. There are so many at most, rounded up to a vector.
inline constexpr int kMaxColumnRuns = round_up<int>(ceil_div<int>(kMaxExperts + 2, kWarpSize), 4);

struct AlignPlan {
  enum Meeting : std::uint8_t { kNone, kInCluster, kAtSecondLaunch };

  int chunks;  // a block for each
  int rows_per_chunk;
  // The first warps have the pairs, and the last a thread for each column. In one launch they are
  // not the same, as far as there is room, so that neither kind of work waits for the other. The
  // many blocks of two launches save the instructions of those further warps.
  int pair_warps;
  int first_column_warp;
  int warps;
  int padded_columns;  // to whole runs
  int count_vectors;   // of a column
  Divisor k;
  Divisor block_size;
  int pairs_per_warp;  // a multiple of 32
  int count_bytes;     // of a chunk's count in the workspace
  int joined_chunks;   // of the first launch, in each of the second
  int meeting;         // of the chunks

  MOEGRAPH_HD int column_threads() const { return (warps - first_column_warp) * kWarpSize; }

  // Gives the pairs and the columns warps of their own, as far as there is room.
  AlignPlan with_separate_warps() const {
    AlignPlan plan = *this;
    const int column_warps = warps - first_column_warp;
    plan.warps = std::min(pair_warps + column_warps, kAlignMaxWarps);
    plan.first_column_warp = plan.warps - column_warps;
    return plan;
  }

  // Whether no thread has a second pair or column.
  bool has_one_round(const AlignParams& p) const {
    return pairs_per_warp <= kWarpSize && p.columns() <= column_threads();
  }

  LaunchShape shape() const {
    return {.blocks = chunks,
            .threads = warps * kWarpSize,
            .shared_bytes =
                (kMaxColumnRuns + (count_vectors * kWarpsPerVector + 2) * padded_columns) * 4,
            .cluster_size = meeting == kInCluster ? chunks : 1};
  }
};

template <class Params>
struct AlignLaunch {
  AlignPlan plan;
  Params params;
};

// About `wanted`, or more if there is much to fill. A second launch reads whole vectors of counts.
inline int count_chunks(const AlignParams& p, const GpuTraits& gpu, const Tuning& tuning,
                        std::int64_t wanted, bool one_launch) {
  const int most = one_launch ? gpu.max_cluster_size
                              : std::min(max_align_chunks(p.experts), tuning.align_most_blocks);
  wanted = std::max(wanted, p.sorted_size / tuning.align_outputs_per_block);
  const auto chunks = static_cast<unsigned>(std::clamp<std::int64_t>(wanted, 1, most));
  return static_cast<int>(one_launch ? std::bit_ceil(chunks)
                                     : round_up<unsigned>(chunks, kChunksPerVector));
}

inline int bytes_to_hold(int count) {
  return ceil_div(static_cast<int>(std::bit_width(static_cast<unsigned>(count))), 8);
}

// For chunks of `rows` rows. With `pair_warps` of 0, as many as have 32 pairs each.
inline AlignPlan plan_chunks(const AlignParams& p, int chunks, int rows, bool one_launch,
                             int pair_warps = 0) {
  const int padded_columns = round_up(p.columns(), kWarpSize);
  const int runs = ceil_div(rows * p.k, kWarpSize);
  const int vectors_that_fit =
      ((kMaxSharedBytes / 4 - kMaxColumnRuns) / padded_columns - 2) / kWarpsPerVector;
  if (pair_warps == 0)
    pair_warps = std::clamp(runs, 1, std::min(kMaxPairWarps, vectors_that_fit * kWarpsPerVector));
  const int column_warps = std::min(padded_columns / kWarpSize, kAlignMaxWarps);
  const int warps = std::max(pair_warps, column_warps);
  const AlignPlan plan{.chunks = chunks,
                       .rows_per_chunk = rows,
                       .pair_warps = pair_warps,
                       .first_column_warp = warps - column_warps,
                       .warps = warps,
                       .padded_columns = padded_columns,
                       .count_vectors = ceil_div(pair_warps, kWarpsPerVector),
                       .k = Divisor(p.k),
                       .block_size = Divisor(p.block_size),
                       .pairs_per_warp = ceil_div(runs, pair_warps) * kWarpSize,
                       .count_bytes = bytes_to_hold(rows * p.k),
                       .joined_chunks = 1,
                       .meeting = chunks == 1  ? AlignPlan::kNone
                                  : one_launch ? AlignPlan::kInCluster
                                               : AlignPlan::kAtSecondLaunch};
  return one_launch ? plan.with_separate_warps() : plan;
}

inline AlignPlan plan_align(const AlignParams& p, const GpuTraits& gpu, const Tuning& tuning) {
  const int limit = tuning.align_one_launch_up_to_pairs / kMaxClusterSize * gpu.max_cluster_size;
  const bool one_launch = p.pairs() <= limit;
  const int wanted = ceil_div(p.rows, std::max(tuning.align_pairs_per_block / p.k, 1));
  const int chunks = count_chunks(p, gpu, tuning, wanted, one_launch);
  return plan_chunks(p, chunks, ceil_div(p.rows, chunks), one_launch);
}

// Each of its blocks adds up all chunks' counts, so it takes two chunks if they fit one round.
inline AlignPlan plan_second_launch(const AlignParams& p, const AlignPlan& first) {
  const int joined = first.rows_per_chunk * p.k <= kMaxPairWarps * kWarpSize / 2 ? 2 : 1;
  AlignPlan plan = plan_chunks(p, first.chunks / joined, first.rows_per_chunk * joined, false);
  plan.count_vectors = 1;  // room for the first chunk's counts
  plan.count_bytes = first.count_bytes;
  plan.joined_chunks = joined;
  return plan;
}

}  // namespace moegraph::detail
