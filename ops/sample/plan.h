#pragma once

#include <algorithm>
#include <cstdint>

#include "common/tuning.h"
#include "moegraph/detail/gpu.h"
#include "moegraph/detail/portable.h"

namespace moegraph::detail {

// With 512, a thread would have 128 registers, and the kernel would spill on sm_120.
inline constexpr int kSampleMaxThreads = 384;
inline constexpr int kSampleMaxWarps = kSampleMaxThreads / kWarpSize;

inline constexpr int kSampleSharedBytes = 29 * 1024;

// A row spreads over a cluster while multiprocessors would otherwise idle.
inline LaunchShape plan_sample(std::int64_t rows, int vocabulary, const GpuTraits& gpu,
                               const Tuning& tuning) {
  int blocks = 1;
  while (2 * blocks <= gpu.max_cluster_size && rows * 2 * blocks <= gpu.multiprocessors &&
         2 * blocks * tuning.sample_tokens_per_block <= vocabulary) {
    blocks *= 2;
  }
  return {.blocks = rows * blocks,
          .threads = std::min(round_up(vocabulary, kWarpSize), tuning.sample_threads),
          .shared_bytes = kSampleSharedBytes,
          .cluster_size = blocks};
}

}  // namespace moegraph::detail
