#include <fmt/format.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>

#include "ops/random_cases.h"
#include "support/backend_test.h"

namespace moegraph::test {
namespace {

using Minutes = std::chrono::duration<double, std::ratio<60>>;

constexpr std::uint64_t kTenfoldEvery = 11;

std::string setting(const char* name, const std::string& otherwise) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return text != nullptr && *text != '\0' ? text : otherwise;
}

// A case's number decides all about it, so a run that starts at a failed case repeats it at once.
void check_case(std::uint64_t number) {
  const std::vector<TestBackend> all = backends();
  const RandomCase& random_case = kRandomCases[number % kRandomCases.size()];
  const TestBackend& backend = all[number / kRandomCases.size() % all.size()];
  SCOPED_TRACE(
      fmt::format("{} on {}: repeat with SEED={}", random_case.name, backend.name, number));
  // NOLINTNEXTLINE(concurrency-mt-unsafe): an abort in the emulator then names the case too
  setenv("MOEGRAPH_EMULATOR_SEED", std::to_string(number).c_str(), 1);
  Rig rig(backend.device);
  EXPECT_NO_THROW(random_case.check(rig, number, number % kTenfoldEvery == 0 ? 10 : 1));
}

TEST(Soak, RandomCases) {
  const Minutes limit(std::stod(setting("MOEGRAPH_SOAK_MINUTES", "1")));
  const std::uint64_t seed =
      std::stoull(setting("MOEGRAPH_SOAK_SEED", std::to_string(std::random_device()())));
  const auto start = std::chrono::steady_clock::now();
  std::uint64_t cases = 0;
  std::uint64_t tenfold = 0;
  for (Minutes elapsed{}, report{}; elapsed < limit && !HasFailure();) {
    if (elapsed >= report) {
      fmt::print("seed {}: {} cases after {:.0f} min\n", seed, cases, elapsed.count());
      std::fflush(stdout);
      report += Minutes(1);
    }
    tenfold += (seed + cases) % kTenfoldEvery == 0 ? 1 : 0;
    check_case(seed + cases++);
    elapsed = std::chrono::steady_clock::now() - start;
  }
  fmt::print("seed {}: {} cases, {} of them with ten times the usual limits on size\n", seed, cases,
             tenfold);
}

}  // namespace
}  // namespace moegraph::test
