// Kernels with one race each, which ThreadSanitizer must report whatever values come out.

#include "broken_kernels.cuh"

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __tsan_default_options() { return "halt_on_error=1"; }

namespace moegraph::test {
namespace {

constexpr const char* kRace = "ThreadSanitizer: data race";

enum class Between : std::uint8_t { kNothing, kShuffle, kAtomic, kWarp, kBlock, kCluster };

template <Between What>
MOEGRAPH_DEVICE void wait_for_others() {
  if (What == Between::kShuffle) __shfl_xor_sync(detail::kFullWarp, 0, 1);
  if (What == Between::kAtomic) atomicAdd(shared_as<int>() + 63, 1);
  if (What == Between::kWarp) __syncwarp();
  if (What == Between::kBlock) __syncthreads();
  if (What == Between::kCluster) detail::Cluster{2}.sync();
}

// One thread of the grid writes, and another reads.
template <int Reader, Between What, int Writer = 0>
__global__ void hand_over(int* out) {
  if (detail::grid_thread_id() == Writer) out[0] = 1;
  wait_for_others<What>();
  if (detail::grid_thread_id() == Reader) out[2] = out[0];
}

TEST_F(EmulatorDeathTest, OnlyAWarpBarrierOrdersLanes) {
  run(hand_over<1, Between::kWarp>);
  EXPECT_DEATH(run(hand_over<1, Between::kNothing>), kRace);
  EXPECT_DEATH(run(hand_over<1, Between::kShuffle>), kRace);
  EXPECT_DEATH(run(hand_over<1, Between::kAtomic>), kRace);
}

TEST_F(EmulatorDeathTest, OnlyABlockBarrierOrdersWarps) {
  run(hand_over<32, Between::kBlock>);
  EXPECT_DEATH(run(hand_over<32, Between::kWarp>), kRace);
}

TEST_F(EmulatorDeathTest, OnlyAClusterBarrierOrdersBlocks) {
  constexpr detail::LaunchShape kCluster{.blocks = 2, .cluster_size = 2};
  run(hand_over<32, Between::kCluster>, kCluster);
  EXPECT_DEATH(run(hand_over<32, Between::kBlock>, kCluster), kRace);
  // Whichever block runs first.
  EXPECT_DEATH(run(hand_over<32, Between::kBlock>, {.blocks = 2}), kRace);
  EXPECT_DEATH(run(hand_over<0, Between::kBlock, 32>, {.blocks = 2}), kRace);
}

// Writes what is there already, so no result could show the race.
template <bool SecondBarrier>
__global__ void reuse_shared(int* out) {
  for (int round = 0; round < 2; ++round) {
    shared_as<int>()[thread_id()] = 1;
    __syncthreads();
    out[thread_id()] = shared_as<int>()[thread_id() ^ 32];
    if (SecondBarrier) __syncthreads();
  }
}

TEST_F(EmulatorDeathTest, ThreadSanitizerStopsAtAMissingBarrierBeforeReuse) {
  run(reuse_shared<true>);
  EXPECT_DEATH(run(reuse_shared<false>), kRace);
}

template <bool Atomic>
__global__ void count_threads(int* out) {
  if (Atomic) atomicAdd(out, 1);
  if (!Atomic) ++*out;
}

TEST_F(EmulatorDeathTest, ThreadSanitizerStopsAtACountThatIsNotAtomic) {
  run(count_threads<true>, {.blocks = 4});
  EXPECT_DEATH(run(count_threads<false>), kRace);
}

}  // namespace
}  // namespace moegraph::test
