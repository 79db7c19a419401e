#pragma once

// For the tests that commit a bug to show that it is caught.

#include <gtest/gtest.h>

#include "support/run_kernel.cuh"

namespace moegraph::test {

using detail::thread_id;

inline constexpr detail::LaunchShape kBlock{.threads = 64, .shared_bytes = 64 * sizeof(int)};

// Gives the kernel `count` zeros, and returns what it left of them.
inline std::vector<int> run(void (*kernel)(int*), const detail::LaunchShape& shape = kBlock,
                            int count = 64) {
  Rig rig(Device::cuda(0));
  return run_kernel(rig, kernel, shape, std::vector<int>(count));
}

class EmulatorDeathTest : public testing::Test {
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

}  // namespace moegraph::test
