// Kernels with one bug each that the emulator alone lets pass, and ASan or UBSan must not.

#include <climits>

#include "broken_kernels.cuh"

// LeakSanitizer needs ptrace, which containers deny.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __asan_default_options() { return "detect_leaks=0"; }

namespace moegraph::test {
namespace {

constexpr int kExperts = 8;

// As many ids as threads follow a table of experts. The buggy gate skips a row that has no maximum.
template <bool WritesEveryId>
__global__ void gate_and_look_up(int* table) {
  int* ids = table + kExperts;
  if (WritesEveryId || thread_id() != 5) ids[thread_id()] = thread_id() % kExperts;
  ids[thread_id()] = table[ids[thread_id()]];
}

void run_on_fresh_memory(void (*kernel)(int*)) {
  Rig rig(Device::cuda(0));
  const Tensor fresh = allocate(rig.device(), DType::kInt32, {kExperts + kBlock.threads});
  detail::launch("test kernel", kernel, kBlock, rig.stream(), static_cast<int*>(fresh.data));
  rig.synchronize();
}

TEST_F(EmulatorDeathTest, AddressSanitizerStopsAtAnUnwrittenIdUsedAsAnIndex) {
  run_on_fresh_memory(gate_and_look_up<true>);
  EXPECT_DEATH(run_on_fresh_memory(gate_and_look_up<false>), "AddressSanitizer.*READ of size 4");
}

template <bool Clears>
__global__ void follow_cursor(int* out) {
  int& cursor = shared_as<int>()[thread_id()];
  if (Clears) cursor = 0;
  out[thread_id()] = shared_as<unsigned char>()[cursor % 1024];
}

TEST_F(EmulatorDeathTest, AddressSanitizerStopsAtACursorInUninitialisedSharedMemory) {
  run(follow_cursor<true>);
  EXPECT_DEATH(run(follow_cursor<false>), "AddressSanitizer|illegal address");
}

__global__ void read_next(int* out) {
  if (thread_id() == 0) out[0] = out[63];
}

TEST_F(EmulatorDeathTest, AddressSanitizerStopsAtAReadJustPastAnAllocation) {
  run(read_next, kBlock, 64);
  EXPECT_DEATH(run(read_next, kBlock, 63), "AddressSanitizer.*READ of size 4");
}

__global__ void offset_in_32_bits(int* out) { out[thread_id()] = thread_id() * (INT_MAX / 32); }

__global__ void id_from_nan(int* out) {
  const auto zero = static_cast<float>(out[thread_id()]);
  out[thread_id()] = static_cast<int>(zero / zero);
}

TEST_F(EmulatorDeathTest, UndefinedBehaviorSanitizerStopsAtAnOverflow) {
  EXPECT_DEATH(run(offset_in_32_bits), "signed integer overflow");
  EXPECT_DEATH(run(id_from_nan), "nan is outside the range");
}

}  // namespace
}  // namespace moegraph::test
