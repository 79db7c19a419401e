#pragma once

// Every size at which a CUDA launch plan changes. None changes a result.

namespace moegraph::detail::tuning {

// Gate: up to here a row gets a whole warp, for latency; beyond, as few lanes as can hold it.
inline constexpr int kGateWarpPerRowUpTo = 2048;
inline constexpr int kGateWarps = 4;

// Align: what a block should have to do before another is worth a barrier or a launch.
inline constexpr int kAlignPairsPerBlock = 1024;
inline constexpr int kAlignOutputsPerBlock = 16384;
inline constexpr int kAlignOneLaunchUpToPairs = 16384;

// Route: one launch, by one cluster or failing that one block, up to so many rows.
inline constexpr int kRouteClusterUpToRows = 256;
inline constexpr int kRouteBlockUpToRows = 64;

// Sample: a row spreads over a cluster while each block keeps this many tokens.
inline constexpr int kSampleTokensPerBlock = 8192;

// Dispatch and combine stride over their output with this many blocks a multiprocessor at most.
inline constexpr int kMoveBlocksPerMultiprocessor = 16;

}  // namespace moegraph::detail::tuning
