#pragma once

// Thin wrappers over warps, blocks and clusters. Every collective here needs the whole warp, block
// or cluster to call it; blocks are one-dimensional and made of whole warps.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "moegraph/detail/gpu.h"
#include "moegraph/detail/portable.h"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define MOEGRAPH_HAS_CLUSTERS 1
#else
#define MOEGRAPH_HAS_CLUSTERS 0
#endif

namespace moegraph::detail {

inline constexpr unsigned kFullWarp = 0xFFFFFFFFU;

// The block's LaunchShape::shared_bytes, uninitialised. The emulator brings its own definition.
#ifdef __CUDACC__
MOEGRAPH_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(16) std::byte storage[];
  return storage;
}
#else
std::byte* shared_memory();
void note_read(const void* address, std::size_t bytes);
#endif

// A plain load. Logits go through it, so that the emulator can count the passes over them.
template <class T>
MOEGRAPH_DEVICE T read_input(const T* address) {
#ifndef __CUDACC__
  note_read(address, sizeof(T));
#endif
  return *address;
}

MOEGRAPH_DEVICE int thread_id() { return static_cast<int>(threadIdx.x); }
MOEGRAPH_DEVICE int block_id() { return static_cast<int>(blockIdx.x); }
MOEGRAPH_DEVICE int block_size() { return static_cast<int>(blockDim.x); }
MOEGRAPH_DEVICE int lane_id() { return static_cast<int>(threadIdx.x % kWarpSize); }
MOEGRAPH_DEVICE int warp_id() { return static_cast<int>(threadIdx.x / kWarpSize); }
MOEGRAPH_DEVICE int block_warps() { return static_cast<int>(blockDim.x / kWarpSize); }
MOEGRAPH_DEVICE std::int64_t grid_thread_id() {
  return std::int64_t{block_id()} * block_size() + thread_id();
}
MOEGRAPH_DEVICE std::int64_t grid_threads() { return std::int64_t{gridDim.x} * block_size(); }
MOEGRAPH_DEVICE int lowest_bit(unsigned mask) { return __ffs(static_cast<int>(mask)) - 1; }

MOEGRAPH_DEVICE void add_atomically(std::int64_t& total, unsigned count) {
  using Word = unsigned long long;  // as atomicAdd spells it
  atomicAdd(reinterpret_cast<Word*>(&total), Word{count});
}

// The reductions run over each aligned run of `width` lanes, a power of two, and give every lane
// its run's result. A whole warp has an instruction for it, 32 bits at a time.
MOEGRAPH_DEVICE std::uint32_t warp_max(std::uint32_t value, int width = kWarpSize) {
  if (width == kWarpSize) return __reduce_max_sync(kFullWarp, value);
  for (int step = 1; step < width; step *= 2) {
    value = std::max(value, __shfl_xor_sync(kFullWarp, value, step));
  }
  return value;
}

MOEGRAPH_DEVICE std::uint64_t warp_max(std::uint64_t value) {
  const auto high = static_cast<std::uint32_t>(value >> 32);
  const std::uint32_t top = warp_max(high);
  return std::uint64_t{top} << 32 | warp_max(high == top ? static_cast<std::uint32_t>(value) : 0U);
}

// Values have `Bits` bits at most.
template <int Bits = 64>
MOEGRAPH_DEVICE std::uint64_t warp_sum(std::uint64_t value, int width = kWarpSize) {
  if (width < kWarpSize) {
    for (int step = 1; step < width; step *= 2) value += __shfl_xor_sync(kFullWarp, value, step);
    return value;
  }
  constexpr int kLimbBits = 27;  // 32 of them cannot overflow
  std::uint64_t sum = 0;
  MOEGRAPH_UNROLL
  for (int shift = 0; shift < Bits; shift += kLimbBits) {
    const auto limb = static_cast<std::uint32_t>(value >> shift) & ((1U << kLimbBits) - 1);
    sum += std::uint64_t{__reduce_add_sync(kFullWarp, limb)} << shift;
  }
  return sum;
}

template <class T>
MOEGRAPH_DEVICE T warp_inclusive_sum(T value) {
  MOEGRAPH_UNROLL
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T before = __shfl_up_sync(kFullWarp, value, step);
    if (lane_id() >= step) value += before;
  }
  return value;
}

template <class T>
struct Scanned {
  T before;  // the sum over lower threads
  T total;
};

// `warp_totals` is shared memory for one value a warp. A barrier must come before its next use.
template <class T>
MOEGRAPH_DEVICE Scanned<T> block_exclusive_sum(T value, T* warp_totals) {
  const T within = warp_inclusive_sum(value);
  if (lane_id() == kWarpSize - 1) warp_totals[warp_id()] = within;
  __syncthreads();
  const T own = lane_id() < block_warps() ? warp_totals[lane_id()] : T{0};
  const T through = warp_inclusive_sum(own);
  const T earlier_warps = __shfl_sync(kFullWarp, through - own, warp_id());
  return {earlier_warps + within - value, __shfl_sync(kFullWarp, through, kWarpSize - 1)};
}

// The blocks that cooperate on one piece of work. A size of 1 needs no hardware support.
struct Cluster {
  int size;

  MOEGRAPH_DEVICE int rank() const { return block_id() % size; }

  // Orders the cluster's accesses to shared and global memory.
  MOEGRAPH_DEVICE void sync() const {
#if MOEGRAPH_HAS_CLUSTERS
    if (size > 1) {
      __cluster_barrier_arrive();
      __cluster_barrier_wait();
      return;
    }
#endif
    __syncthreads();
  }

  // The same shared object in another block. Valid between the first sync and the last.
  template <class T>
  MOEGRAPH_DEVICE T* peer(T* local, [[maybe_unused]] int peer_rank) const {
#if MOEGRAPH_HAS_CLUSTERS
    if (size > 1) return static_cast<T*>(__cluster_map_shared_rank(local, peer_rank));
#endif
    return local;
  }
};

}  // namespace moegraph::detail
