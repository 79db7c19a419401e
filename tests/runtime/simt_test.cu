// On a GPU these also show that the emulator's intrinsics mean what the hardware's do.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>

#include "moegraph/detail/float16.h"
#include "support/backend_test.h"
#include "support/random.h"
#include "support/run_kernel.cuh"

namespace moegraph::test {
namespace {

using detail::kFullWarp;
using detail::kWarpSize;
using detail::thread_id;
using Word = std::uint64_t;
using Words = std::vector<Word>;

constexpr int kThreads = 160;

class Simt : public BackendTest {
 protected:
  // Thread t must turn values[t] into expected(t).
  void expect_each(void (*kernel)(Word*), const std::function<Word(int)>& expected) {
    Words wanted(kThreads);
    for (int thread = 0; thread < kThreads; ++thread) wanted[thread] = expected(thread);
    const detail::LaunchShape shape{.threads = kThreads, .shared_bytes = kWarpSize * sizeof(Word)};
    EXPECT_EQ(run_kernel(*this, kernel, shape, values), wanted);
  }

  void draw(Word mask) {
    Random random(mask);
    for (Word& value : values) value = random.bits() & mask;
  }

  Word sum(int begin, int count) const {
    return std::accumulate(values.begin() + begin, values.begin() + begin + count, Word{0});
  }
  Word max(int begin, int count) const {
    return *std::max_element(values.begin() + begin, values.begin() + begin + count);
  }
  Word lanes_where(int thread, const std::function<bool(Word)>& holds) const {
    Word mask = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      if (holds(values[(thread & -kWarpSize) + lane])) mask |= Word{1} << lane;
    }
    return mask;
  }

  Words values = Words(kThreads);
};
MOEGRAPH_TEST_ON_GPUS(Simt);

// Defines a kernel that replaces each thread's `x`.
#define MOEGRAPH_MAP_KERNEL(name, expression) \
  __global__ void name(Word* words) {         \
    const Word x = words[thread_id()];        \
    words[thread_id()] = (expression);        \
  }

MOEGRAPH_MAP_KERNEL(max_of_32, detail::warp_max(static_cast<std::uint32_t>(x)))
MOEGRAPH_MAP_KERNEL(wide_max, detail::warp_max(x))

TEST_P(Simt, FindsTheMaximumOfAWarp) {
  draw(0xFFFFFFFF);
  expect_each(max_of_32, [&](int t) { return max(t & -32, 32); });
  draw(0x80000001'FFFFFFFF);  // many ties in the upper half
  expect_each(wide_max, [&](int t) { return max(t & -32, 32); });
}

MOEGRAPH_MAP_KERNEL(sum_of_32, detail::warp_sum(x))
MOEGRAPH_MAP_KERNEL(warp_prefix, detail::warp_inclusive_sum(x))

TEST_P(Simt, SumsAndScansAll64Bits) {
  draw(~Word{0});
  expect_each(sum_of_32, [&](int t) { return sum(t & -32, 32); });
  expect_each(warp_prefix, [&](int t) { return sum(t & -32, t % 32 + 1); });
}

MOEGRAPH_MAP_KERNEL(from_lane_11_of_8, __shfl_sync(kFullWarp, x, 11, 8))
MOEGRAPH_MAP_KERNEL(up_3_of_8, __shfl_up_sync(kFullWarp, x, 3, 8))
MOEGRAPH_MAP_KERNEL(xor_9_of_8, __shfl_xor_sync(kFullWarp, x, 9, 8))

TEST_P(Simt, ShufflesWithinRuns) {
  draw(~Word{0});
  expect_each(from_lane_11_of_8, [&](int t) { return values[(t & -8) + 3]; });
  expect_each(up_3_of_8, [&](int t) { return values[t % 8 < 3 ? t : t - 3]; });
  expect_each(xor_9_of_8, [&](int t) { return values[std::min(t, t ^ 9)]; });
}

MOEGRAPH_MAP_KERNEL(ballot, __ballot_sync(kFullWarp, x == 1))
MOEGRAPH_MAP_KERNEL(match, __match_any_sync(kFullWarp, static_cast<int>(x)))
MOEGRAPH_MAP_KERNEL(count, __syncthreads_count(x == 1))

TEST_P(Simt, VotesAndMatches) {
  draw(3);
  expect_each(ballot, [&](int t) { return lanes_where(t, [](Word x) { return x == 1; }); });
  expect_each(match, [&](int t) { return lanes_where(t, [&](Word x) { return x == values[t]; }); });
  expect_each(count, [&](int) { return std::ranges::count(values, Word{1}); });
}

MOEGRAPH_MAP_KERNEL(dot, __dp4a(static_cast<unsigned>(x), 0x00020101U, 7U))
MOEGRAPH_MAP_KERNEL(funnel, __funnelshift_rc(0x01010101U, 0U, static_cast<unsigned>(x) & 63))

TEST_P(Simt, AddsBytesAndShiftsWithAClamp) {
  draw(0xFFFFFFFF);
  expect_each(dot, [&](int t) {
    return 7 + (values[t] & 255) + (values[t] >> 8 & 255) + 2 * (values[t] >> 16 & 255);
  });
  expect_each(funnel, [&](int t) { return Word{0x01010101} >> (values[t] & 63); });
}

MOEGRAPH_MAP_KERNEL(floor_of_quarter,
                    static_cast<Word>(__float2int_rd((static_cast<float>(x) - 128) / 4) + 32))
MOEGRAPH_MAP_KERNEL(floor_of_huge,
                    static_cast<unsigned>(__float2int_rd(x % 2 == 0 ? 1e30F : -1e30F)))

TEST_P(Simt, RoundsDownToAnIntegerAndSaturates) {
  draw(0xFF);
  expect_each(floor_of_quarter, [&](int t) { return values[t] / 4; });
  expect_each(floor_of_huge, [&](int t) { return 0x7FFFFFFF + values[t] % 2; });
}

// Each block ends with the sum of its cluster's values. values[0] is the cluster size.
__global__ void sum_over_cluster(int* values) {
  const detail::Cluster cluster{values[0]};
  int* own = values + 1 + detail::block_id();
  if (thread_id() == 0) *shared_as<int>() = 0;
  cluster.sync();
  if (thread_id() < cluster.size) atomicAdd(cluster.peer(shared_as<int>(), thread_id()), *own);
  cluster.sync();
  if (thread_id() == 0) *own = *shared_as<int>();
}

TEST_P(Simt, SharesMemoryAcrossACluster) {
  constexpr int kBlocks = 16;
  for (int size = 1; size <= detail::gpu_traits(device().index).max_cluster_size; size *= 2) {
    std::vector given{size};
    std::vector expected{size};
    for (int block = 0; block < kBlocks; ++block) {
      given.push_back(1 << block);
      expected.push_back(((1 << size) - 1) << (block / size * size));
    }
    EXPECT_EQ(run_kernel(*this, sum_over_cluster, {kBlocks, 64, sizeof(int), size}, given),
              expected);
  }
}

MOEGRAPH_HD std::uint32_t widened(std::uint32_t bits) {
  const float value = detail::to_float(detail::Float16{static_cast<std::uint16_t>(bits)});
  return detail::bits_of(detail::from_float<float>(value));
}

__global__ void widen_float16(std::uint32_t* bits) {
  bits[detail::grid_thread_id()] = widened(bits[detail::grid_thread_id()]);
}

// nvcc's code converts by instruction, the host's by arithmetic.
TEST_P(Simt, WidensEveryFloat16AsTheHostDoes) {
  std::vector<std::uint32_t> bits(1 << 16);
  std::iota(bits.begin(), bits.end(), 0U);
  const auto on_device = run_kernel(*this, widen_float16, {.blocks = 256, .threads = 256}, bits);
  std::ranges::transform(bits, bits.begin(), widened);
  EXPECT_EQ(on_device, bits);
}

}  // namespace
}  // namespace moegraph::test
