#include "support/backend_test.h"

#include <cstdlib>
#include <string_view>

namespace moegraph::test {
namespace {

bool is_present(Device device) { return !device.is_cuda() || device.index < cuda_device_count(); }

bool gpu_required() {
  const char* value = std::getenv("MOEGRAPH_REQUIRE_GPU");  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace

std::vector<TestBackend> gpu_backends() {
  std::vector<TestBackend> all = backends();
  std::erase_if(all, [](const TestBackend& backend) { return !backend.device.is_cuda(); });
  return all;
}

void BackendTest::SetUp() {
  if (is_present(device())) return;
  if (gpu_required()) FAIL() << "MOEGRAPH_REQUIRE_GPU=1, but there is no GPU or no CUDA build";
  GTEST_SKIP() << "no GPU";
}

void BackendTest::TearDown() {
  if (is_present(device())) synchronize();
}

}  // namespace moegraph::test
