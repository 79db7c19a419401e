#include "support/backend_test.h"

namespace moegraph::test {

std::vector<TestBackend> backends() { return {{"cpu", Device::cpu()}, {"cuda", Device::cuda()}}; }

std::optional<std::int64_t> kernels_launched() { return std::nullopt; }
std::optional<std::int64_t> blocking_calls() { return std::nullopt; }

}  // namespace moegraph::test
