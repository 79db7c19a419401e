#pragma once

// Every size at which a CUDA launch plan changes. None changes a result. tuning.cpp lists the other
// values that a sweep may try.

namespace moegraph::detail {

struct Tuning {
  // Up to here a row gets a whole warp, for latency; beyond, as few lanes as can hold it.
  int gate_warp_per_row_up_to = 2048;
  int gate_warps = 4;

  // What a block should have to do before another is worth a barrier or a launch.
  int align_pairs_per_block = 1024;
  int align_outputs_per_block = 16384;
  int align_one_launch_up_to_pairs = 16384;
  int align_most_blocks = 128;  // in two launches; each block of the second reads all their counts

  // One launch, by one cluster or failing that one block, up to so many rows.
  int route_cluster_up_to_rows = 256;
  int route_block_up_to_rows = 64;
  int route_warps_per_block = 16;  // that gate; fewer spread the rows over more multiprocessors

  // A row spreads over a cluster while each block keeps this many tokens.
  int sample_tokens_per_block = 8192;
  int sample_threads = 384;

  // Dispatch and combine stride over their output with at most this many blocks.
  int move_blocks_per_multiprocessor = 16;
};

// The defaults, unless set_thresholds() changed them. A call reads it once, so its plan is of one
// piece whatever other threads set meanwhile.
Tuning current_tuning();

}  // namespace moegraph::detail
