#include "ops/random_cases.h"
#include "support/backend_test.h"

namespace moegraph::test {
namespace {

class RandomCases : public BackendTest {};
MOEGRAPH_TEST_ON_ALL_BACKENDS(RandomCases);

// `make soak` goes on from here.
TEST_P(RandomCases, Hold) {
  for (const RandomCase& random_case : kRandomCases) {
    for (std::uint64_t seed = 0; seed < 12; ++seed) {
      SCOPED_TRACE(testing::Message() << random_case.name << ", seed " << seed);
      random_case.check(*this, seed, 1);
    }
  }
}

}  // namespace
}  // namespace moegraph::test
