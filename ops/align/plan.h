#pragma once

#include <algorithm>
#include <bit>

#include "align/params.h"
#include "common/tuning.h"
#include "moegraph/detail/gpu.h"

namespace moegraph::detail {

inline constexpr int kAlignMaxWarps = 16;

struct AlignPlan {
  LaunchShape shape;  // a block for each chunk
  int rows_per_chunk;
  unsigned pairs_per_warp;  // a multiple of 32
  int ranking_warps;        // those that have a row of counts in shared memory
  bool one_launch;          // the chunks are one block or one cluster, and meet at a barrier

  MOEGRAPH_HD int chunks() const { return static_cast<int>(shape.blocks); }
};

inline int most_chunks(const AlignParams& p, const GpuTraits& gpu, const Tuning& tuning,
                       bool one_launch) {
  return one_launch ? gpu.max_cluster_size
                    : std::min(max_align_chunks(p.experts), tuning.align_most_blocks);
}

// The plan for about `chunks` blocks of `warps` warps.
inline AlignPlan plan_chunks(const AlignParams& p, const GpuTraits& gpu, const Tuning& tuning,
                             std::int64_t chunks, int warps, bool one_launch) {
  chunks = std::max(chunks, p.sorted_size / tuning.align_outputs_per_block);
  chunks = std::clamp<std::int64_t>(chunks, 1, most_chunks(p, gpu, tuning, one_launch));
  if (one_launch) chunks = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(chunks));

  constexpr int kScanWords = kAlignMaxWarps;
  const int rows = ceil_div(p.rows, static_cast<int>(chunks));
  const int runs = ceil_div(rows * p.k, kWarpSize);
  const int ranking_warps =
      std::clamp(runs, 1, std::min(warps, (kMaxSharedBytes / 4 - kScanWords) / p.columns()));
  return {.shape = {.blocks = chunks,
                    .threads = warps * kWarpSize,
                    .shared_bytes = (kScanWords + ranking_warps * p.columns()) * 4,
                    .cluster_size = one_launch ? static_cast<int>(chunks) : 1},
          .rows_per_chunk = rows,
          .pairs_per_warp = static_cast<unsigned>(ceil_div(runs, ranking_warps)) * kWarpSize,
          .ranking_warps = ranking_warps,
          .one_launch = one_launch || chunks == 1};
}

inline AlignPlan plan_align(const AlignParams& p, const GpuTraits& gpu, const Tuning& tuning) {
  const int limit = tuning.align_one_launch_up_to_pairs / kMaxClusterSize * gpu.max_cluster_size;
  return plan_chunks(p, gpu, tuning, ceil_div(p.pairs(), tuning.align_pairs_per_block),
                     kAlignMaxWarps, p.pairs() <= limit);
}

}  // namespace moegraph::detail
