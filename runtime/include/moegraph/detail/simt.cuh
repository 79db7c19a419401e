#pragma once

// Thin wrappers over warps, blocks and clusters. Every collective here needs the whole warp, block
// or cluster to call it; blocks are one-dimensional and made of whole warps.

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "moegraph/detail/gpu.h"
#include "moegraph/detail/portable.h"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define MOEGRAPH_FROM_SM90 1
#else
#define MOEGRAPH_FROM_SM90 0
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

// Opens a kernel of launch_dependent(). The next kernel is let in only after the wait, since it may
// count on all that came before this one being complete.
MOEGRAPH_DEVICE void await_earlier_kernels() {
#if MOEGRAPH_FROM_SM90
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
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
MOEGRAPH_DEVICE int lowest_bit(unsigned mask) { return __ffs(static_cast<int>(mask)) - 1; }

// For a value that all lanes of the warp share. The compiler then knows that they do, and takes no
// care for lanes that might have parted at a branch on it.
template <class T>
MOEGRAPH_DEVICE T uniform(T value) {
  return __shfl_sync(kFullWarp, value, 0);
}

// Returns `parameter`, in a way that the compiler cannot see through. It would otherwise fetch a
// kernel's parameter anew after each branch, and wait for it each time. The whole warp calls it,
// with the same integer.
template <class T>
MOEGRAPH_DEVICE T kept_in_register(T parameter) {
  return uniform(parameter + lane_id());
}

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

MOEGRAPH_DEVICE void add_atomically(std::int64_t& total, unsigned count) {
  using Word = unsigned long long;  // as atomicAdd spells it
  atomicAdd(reinterpret_cast<Word*>(&total), Word{count});
}

// The reductions give every lane the result. A warp has an instruction for them, 32 bits at a time.
MOEGRAPH_DEVICE std::uint32_t warp_max(std::uint32_t value) {
  return __reduce_max_sync(kFullWarp, value);
}

MOEGRAPH_DEVICE std::uint64_t warp_max(std::uint64_t value) {
  const auto high = static_cast<std::uint32_t>(value >> 32);
  const std::uint32_t top = warp_max(high);
  return std::uint64_t{top} << 32 | warp_max(high == top ? static_cast<std::uint32_t>(value) : 0U);
}

MOEGRAPH_DEVICE std::uint32_t warp_sum(std::uint32_t value) {
  return __reduce_add_sync(kFullWarp, value);
}

// Values have `Bits` bits at most.
template <int Bits = 64>
MOEGRAPH_DEVICE std::uint64_t warp_sum(std::uint64_t value) {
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

// The blocks that cooperate on one piece of work. A size of 1 needs no hardware support.
struct Cluster {
  int size;  // a power of two

  MOEGRAPH_DEVICE int rank() const { return block_id() & (size - 1); }

  // Between these two, the blocks learn that all have started. They order no access to memory,
  // which makes them much cheaper than sync().
  MOEGRAPH_DEVICE void announce_start() const {
#if MOEGRAPH_FROM_SM90
    if (size > 1) __cluster_barrier_arrive_relaxed();
#endif
  }
  MOEGRAPH_DEVICE void await_start() const {
#if MOEGRAPH_FROM_SM90
    if (size > 1) __cluster_barrier_wait();
#endif
  }

  // Orders the cluster's accesses to shared and global memory.
  MOEGRAPH_DEVICE void sync() const {
#if MOEGRAPH_FROM_SM90
    if (size > 1) {
      __cluster_barrier_arrive();
      __cluster_barrier_wait();
      return;
    }
#endif
    __syncthreads();
  }

  // The same shared object in another block. Valid once all have started, until the last sync.
  template <class T>
  MOEGRAPH_DEVICE T* peer(T* local, [[maybe_unused]] int peer_rank) const {
#if MOEGRAPH_FROM_SM90
    if (size > 1) return static_cast<T*>(__cluster_map_shared_rank(local, peer_rank));
#endif
    return local;
  }
};

}  // namespace moegraph::detail
