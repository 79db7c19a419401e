#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "common/tuning.h"
#include "moegraph/detail/gpu.h"
#include "sample/edits.h"
#include "sample/params.h"
#include "sample/race.h"

namespace moegraph::detail {

inline constexpr int kSampleMaxThreads = 512;
inline constexpr int kSampleMaxWarps = kSampleMaxThreads / kWarpSize;

// Shared memory: what every row takes, and what each of its tiles and edits does.
inline constexpr int kSampleSharedBytes = 30 * 1024;
inline constexpr int kSharedBytesPerTile = 10;
inline constexpr int kSharedBytesPerEdit = 8;

static_assert(kSampleSharedBytes + kMaxVocabulary / kTileSize * kSharedBytesPerTile +
                  (kMaxBiases + kMaxDraftDepth) * kSharedBytesPerEdit <=
              kMaxSharedBytes);

MOEGRAPH_HD int shared_bytes_before_edits(int vocabulary) {
  const int bytes = kSampleSharedBytes + kSharedBytesPerTile * tiles_of(vocabulary);
  return (bytes + kSharedBytesPerEdit - 1) & -kSharedBytesPerEdit;
}

// A row spreads over a cluster while all the clusters still run at once.
inline LaunchShape plan_sample(const SampleParams& p, const GpuTraits& gpu, const Tuning& tuning) {
  const std::int64_t rows = p.rows;
  const int vocabulary = p.vocabulary;
  int blocks = 1;
  while (2 * blocks <= gpu.max_cluster_size && rows <= gpu.clusters_at_once[2 * blocks] &&
         2 * blocks * tuning.sample_tokens_per_block <= vocabulary) {
    blocks *= 2;
  }
  // Two half-sized blocks share a multiprocessor, so one row loads while another is being drawn.
  const bool halves =
      rows > std::int64_t{gpu.multiprocessors} * tuning.sample_whole_blocks_up_to_waves ||
      vocabulary <= kSampleMaxWarps * kTileSize;
  return {
      .blocks = rows * blocks,
      .threads = halves ? kSampleMaxThreads / 2 : kSampleMaxThreads,
      .shared_bytes = shared_bytes_before_edits(vocabulary) + kSharedBytesPerEdit * most_edits(p),
      .cluster_size = blocks};
}

// What the kernel gets. It waits for each 64 bytes when it first reads them, so what the first
// loads need comes first.
struct SampleLaunch {
  std::uint8_t cluster_size;
  std::uint8_t log_cluster_size;
  // If a row may be padded or adjusted. Otherwise logits and settings load together.
  bool reads_settings_first;
  // A single row usually accepts its first candidate. Of many rows, one usually does not.
  bool tries_one_first;
  std::uint16_t tiles;
  std::uint16_t tiles_per_warp;  // in the first pass
  SampleParams params;

  SampleLaunch(const SampleParams& p, const LaunchShape& shape, const Tuning& tuning)
      : cluster_size(static_cast<std::uint8_t>(shape.cluster_size)),
        log_cluster_size(static_cast<std::uint8_t>(std::countr_zero(cluster_size))),
        reads_settings_first(p.allowed.data != nullptr || p.history.size > 0 || p.has_edits ||
                             (!p.filters_only && p.mask.may_pad(p.rows))),
        tries_one_first(p.rows <= tuning.sample_one_candidate_up_to_rows),
        tiles(static_cast<std::uint16_t>(tiles_of(p.vocabulary))),
        tiles_per_warp(static_cast<std::uint16_t>(
            ceil_div<int>(tiles, shape.cluster_size * shape.threads / kWarpSize))),
        params(p) {}
};

}  // namespace moegraph::detail
