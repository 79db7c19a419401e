#include "emulator/launch.h"
#include "support/backend_test.h"

namespace moegraph::test {

std::vector<TestBackend> backends() {
  return {{"emulated_sm90", Device::cuda(0), true}, {"emulated_sm80", Device::cuda(1), true}};
}

std::optional<std::int64_t> kernels_launched() { return emulator::grids_run(); }
std::optional<std::int64_t> blocking_calls() { return emulator::blocking_calls(); }

}  // namespace moegraph::test
