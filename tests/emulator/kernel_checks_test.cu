// Kernels with one bug each, which the emulator must not let pass.

#include <gmock/gmock.h>

#include <algorithm>

#include "broken_kernels.cuh"

namespace moegraph::test {
namespace {

using detail::block_id;
using detail::Cluster;
using detail::kFullWarp;
using detail::LaunchShape;
using testing::Contains;
using testing::Each;
using testing::Ne;

constexpr LaunchShape kClusters{.blocks = 32, .shared_bytes = sizeof(int), .cluster_size = 8};

template <int Distance, bool Barrier>
__global__ void read_neighbour(int* out) {
  shared_as<int>()[thread_id()] = 1;
  if (Barrier) __syncthreads();
  out[thread_id()] = shared_as<int>()[thread_id() ^ Distance];
}

TEST(Emulator, ExposesAMissingBarrierBetweenWarpsAndBetweenLanes) {
  EXPECT_THAT(run(read_neighbour<32, true>), Each(1));
  EXPECT_THAT(run(read_neighbour<32, false>), Contains(Ne(1)));
  EXPECT_THAT(run(read_neighbour<1, false>), Contains(Ne(1)));
}

__global__ void read_shared_unwritten(int* out) {
  if (thread_id() != 0) return;
  out[block_id()] = *shared_as<int>();
  *shared_as<int>() = 0;
}

TEST(Emulator, PoisonsSharedMemoryForEveryBlock) {
  EXPECT_THAT(run(read_shared_unwritten, {.blocks = 64, .shared_bytes = 4}), Each(Ne(0)));
}

__global__ void take_tickets(int* out) {
  if (thread_id() == 0) out[1 + block_id()] = atomicAdd(out, 1);
}

TEST(Emulator, ShufflesBlocksTheSameWayEachTime) {
  const std::vector<int> tickets = run(take_tickets, {.blocks = 63});
  EXPECT_FALSE(std::is_sorted(tickets.begin() + 1, tickets.end()));
  EXPECT_EQ(tickets, run(take_tickets, {.blocks = 63}));
}

__global__ void skip_barrier_in_one_warp(int* /*out*/) {
  if (detail::warp_id() == 0) __syncthreads();
}

__global__ void shuffle_in_branches(int* out) {
  if (thread_id() % 2 == 0) {
    out[thread_id()] = __shfl_sync(kFullWarp, 1, 0);
  } else {
    out[thread_id()] = __shfl_xor_sync(kFullWarp, 1, 1);
  }
}

__global__ void vote_after_a_lane_left(int* out) {
  if (thread_id() == 5) return;
  out[thread_id()] = __popc(__ballot_sync(kFullWarp, 1));
}

__global__ void skip_cluster_barrier(int* /*out*/) {
  const Cluster cluster{8};
  if (cluster.rank() != 3) cluster.sync();
}

__global__ void use_partial_mask(int* /*out*/) { __syncwarp(1); }

TEST_F(EmulatorDeathTest, StopsAtACollectiveThatNotAllReach) {
  EXPECT_DEATH(run(skip_barrier_in_one_warp), "deadlock: one warp .*kernel_checks_test.cu:");
  EXPECT_DEATH(run(shuffle_in_branches), "deadlock: one lane waits at .*, another waits at");
  EXPECT_DEATH(run(vote_after_a_lane_left), "deadlock: one lane .*has exited");
  EXPECT_DEATH(run(skip_cluster_barrier, kClusters), "deadlock: one block .*has exited");
  EXPECT_DEATH(run(use_partial_mask), "whole warp");
}

template <int Offset>
__global__ void write_shared(int* /*out*/) {
  shared_as<int>()[thread_id() + Offset] = 1;
}

TEST_F(EmulatorDeathTest, StopsAtAWriteOutsideSharedMemory) {
  run(write_shared<0>);
  EXPECT_DEATH(run(write_shared<1>), "illegal address.*thread 63 of 64");
  EXPECT_DEATH(run(write_shared<-1>), "outside the block's shared memory");
  EXPECT_DEATH(run(write_shared<0>, {.threads = 64, .shared_bytes = 252}), "outside the block's");
}

template <int From, int To>
__global__ void copy_global(int* out) {
  out[thread_id() + To] = out[thread_id() + From] + 1;
}

TEST_F(EmulatorDeathTest, StopsAtAnAccessOutsideAnAllocation) {
  EXPECT_DEATH(run(copy_global<1, 0>), "illegal address");
  EXPECT_DEATH(run(copy_global<0, -1>), "outside an allocation of 256 bytes");
  EXPECT_DEATH(run(copy_global<0, 0>, kBlock, 63), "outside an allocation of 252 bytes");
}

template <class Vector>
__global__ void copy_vector(int* out) {
  const Vector loaded = *reinterpret_cast<const Vector*>(out + 1);
  *reinterpret_cast<Vector*>(out + 8) = loaded;
}

__global__ void index_past_registers(int* out) {
  int registers[4] = {};
  registers[thread_id() % 5] = 1;
  out[thread_id()] = registers[out[thread_id()]];
}

TEST_F(EmulatorDeathTest, StopsAtAMisalignedVectorOrAWildRegisterIndex) {
  EXPECT_DEATH(run(copy_vector<uint2>), "a trap");
  EXPECT_DEATH(run(copy_vector<uint4>), "a trap");
  EXPECT_DEATH(run(index_past_registers), "a trap");
}

template <bool FirstBarrier, bool LastBarrier>
__global__ void count_in_next_block(int* out) {
  const Cluster cluster{8};
  if (thread_id() == 0) *shared_as<int>() = 0;
  if (FirstBarrier) cluster.sync();
  atomicAdd(cluster.peer(shared_as<int>(), (cluster.rank() + 1) % cluster.size), 1);
  if (LastBarrier) cluster.sync();
  out[block_id()] = *shared_as<int>();
}

TEST_F(EmulatorDeathTest, StopsAtAnAccessToAPeerThatIsNotRunning) {
  EXPECT_THAT(run(count_in_next_block<true, true>, kClusters, 32), Each(32));
  EXPECT_DEATH(run(count_in_next_block<true, false>, kClusters), "illegal address");
  EXPECT_DEATH(run(count_in_next_block<false, true>, kClusters), "illegal address");
}

enum class Early : std::uint8_t { kShared, kRead, kWrite, kExit };

template <Early What>
__global__ void start_early(int* out) {
  const bool is_last = block_id() == static_cast<int>(gridDim.x) - 1;
  shared_as<int>()[thread_id()] = What == Early::kRead && is_last ? out[0] : 1;
  if (What == Early::kWrite && is_last) out[0] = 1;
  if (What == Early::kExit && is_last) return;
  detail::await_earlier_kernels();
  atomicAdd(out, shared_as<int>()[thread_id()]);
}

TEST_F(EmulatorDeathTest, StopsADependentLaunchThatDoesNotWait) {
  const auto run_dependent = [](void (*kernel)(int*)) {
    Rig rig(Device::cuda(0));
    const Tensor total = rig.upload(std::vector<int>(1));
    detail::launch_dependent("early", kernel, {.blocks = 20, .shared_bytes = 128}, rig.stream(),
                             static_cast<int*>(total.data));
    return rig.download<int>(total)[0];
  };
  EXPECT_EQ(run_dependent(start_early<Early::kShared>), 20 * 32);
  EXPECT_DEATH(run_dependent(start_early<Early::kRead>), "before the wait for earlier grids");
  EXPECT_DEATH(run_dependent(start_early<Early::kWrite>), "before the wait for earlier grids");
  EXPECT_DEATH(run_dependent(start_early<Early::kExit>), "ended without a wait");
}

template <bool Arrives, bool Waits>
__global__ void greet_cluster(int* /*out*/) {
  if (Arrives) Cluster{8}.announce_start();
  if (Waits) Cluster{8}.await_start();
}

TEST_F(EmulatorDeathTest, StopsAtHalfAClusterBarrier) {
  run(greet_cluster<true, true>, kClusters);
  EXPECT_DEATH(run(greet_cluster<true, false>, kClusters), "an exit between the halves");
  EXPECT_DEATH(run(greet_cluster<false, true>, kClusters), "no arrival before");
}

TEST_F(EmulatorDeathTest, KeepsDeviceMemoryFromTheHostAndFromOtherDevices) {
  Rig rig(Device::cuda(0));
  Tensor tensor = rig.upload(std::vector<int>(64));
  int* data = static_cast<int*>(tensor.data);
  EXPECT_DEATH(*static_cast<volatile int*>(data) = 1, "on the host");

  const auto touch_from = [data](Rig& from) {
    detail::launch("copy", copy_global<0, 0>, kBlock, from.stream(), data);
    from.synchronize();
  };
  touch_from(rig);
  Rig other(Device::cuda(1));
  EXPECT_DEATH(touch_from(other), "illegal address");
  tensor.owner.reset();
  EXPECT_DEATH(touch_from(rig), "illegal address");
}

}  // namespace
}  // namespace moegraph::test
