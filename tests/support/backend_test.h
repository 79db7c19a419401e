#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "support/rig.h"

namespace moegraph::test {

struct TestBackend {
  const char* name = "";
  Device device;
  bool emulated = false;  // slow: a test may choose smaller sizes
};

inline std::ostream& operator<<(std::ostream& out, const TestBackend& backend) {
  return out << backend.name;
}

// Each test binary defines these three, in real_backends.cpp or emulated_backends.cpp.
std::vector<TestBackend> backends();
// Kernels run so far, replayed ones included, once synchronised. Only the emulator can tell.
std::optional<std::int64_t> kernels_launched();
// Likewise, the calls that allocated or freed on a device, or waited for one.
std::optional<std::int64_t> blocking_calls();

std::vector<TestBackend> gpu_backends();

// Skips a backend whose device is missing, or fails under MOEGRAPH_REQUIRE_GPU=1. A test also
// fails if work that it left on the stream does.
class BackendTest : public testing::TestWithParam<TestBackend>, public Rig {
 protected:
  BackendTest() : Rig(GetParam().device) {}
  void SetUp() override;
  void TearDown() override;

  static bool emulated() { return GetParam().emulated; }
};

// For EXPECT_THAT on a callable: it throws std::invalid_argument, with every part in the message.
template <class... Parts>
auto refused_with(const Parts&... parts) {
  return testing::ThrowsMessage<std::invalid_argument>(
      testing::AllOf(testing::HasSubstr(parts)...));
}

}  // namespace moegraph::test

// These instantiate the TEST_Ps of a class derived from BackendTest, as Suite.Test/backend.
#define MOEGRAPH_TEST_ON(Suite, list) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(list), testing::PrintToStringParamName())
#define MOEGRAPH_TEST_ON_ALL_BACKENDS(Suite) MOEGRAPH_TEST_ON(Suite, moegraph::test::backends())
#define MOEGRAPH_TEST_ON_GPUS(Suite) MOEGRAPH_TEST_ON(Suite, moegraph::test::gpu_backends())
