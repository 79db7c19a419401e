// The margins of the quick keys and masses rest on these bounds. The emulator errs as far as the
// PTX ISA allows, and a GPU shows whether it keeps to that.

#include <cmath>
#include <functional>

#include "gate/quick_keys.cuh"
#include "math/noise.h"
#include "sample/cuda/quick_mass.cuh"
#include "support/backend_test.h"
#include "support/random.h"
#include "support/run_kernel.cuh"

namespace moegraph::test {
namespace {

using detail::bits_of;
using detail::float_of;
using Words = std::vector<std::uint32_t>;

constexpr int kThreads = 256;
constexpr int kCount = 256 * kThreads;
constexpr double kU = 0x1p-24;

#define MOEGRAPH_MAP_KERNEL(name, expression)                \
  __global__ void name(std::uint32_t* words) {               \
    const std::uint32_t x = words[detail::grid_thread_id()]; \
    words[detail::grid_thread_id()] = (expression);          \
  }

MOEGRAPH_MAP_KERNEL(sigmoid_kernel, bits_of(detail::quick_sigmoid(float_of(x))))
MOEGRAPH_MAP_KERNEL(softplus_kernel, bits_of(detail::quick_sqrt_softplus(float_of(x))))
MOEGRAPH_MAP_KERNEL(speed_kernel, bits_of(detail::quick_speed(x)))

class QuickFunctions : public BackendTest {
 protected:
  // In units of u.
  double worst(void (*kernel)(std::uint32_t*), const Words& arguments,
               const std::function<double(std::uint32_t, float)>& error) {
    const Words results =
        run_kernel(*this, kernel, {.blocks = kCount / kThreads, .threads = kThreads}, arguments);
    double most = 0;
    for (int i = 0; i < kCount; ++i) {
      const double off = std::abs(error(arguments[i], float_of(results[i]))) / kU;
      most = off <= most ? most : off;  // keeps a NaN
    }
    return most;
  }

  Words logits() {
    Words words;
    for (int i = 0; i < kCount; ++i) {
      const double size = i % 2 == 0 ? 4 : detail::kQuickLogits;
      words.push_back(bits_of(static_cast<float>((2 * random.uniform() - 1) * size)));
    }
    return words;
  }

  Random random{23};
};
MOEGRAPH_TEST_ON_GPUS(QuickFunctions);

TEST_P(QuickFunctions, ScoresStayNearTheExactOnes) {
  EXPECT_LT(
      worst(sigmoid_kernel, logits(),
            [](std::uint32_t x, double quick) { return quick - detail::sigmoid(float_of(x)); }),
      6 + 3);
  EXPECT_LT(worst(softplus_kernel, logits(),
                  [](std::uint32_t x, double quick) {
                    return quick - detail::sqrt_softplus(float_of(x));
                  }),
            30 + 20);
}

TEST_P(QuickFunctions, SpeedsStayNearTheExactOnes) {
  Words words{0, 1, 0x0FFFFFFF, 0x10000000, 0xFFFFFFFE, 0xFFFFFFFF};
  while (words.size() < kCount) {
    const auto word =
        static_cast<std::uint32_t>(random.bits()) >> random.integer(0, 31) * random.integer(0, 1);
    words.push_back(random.chance(0.2) ? ~word : word);
  }
  EXPECT_LT(
      worst(speed_kernel, words,
            [](std::uint32_t word, double quick) { return quick * detail::exponential(word) - 1; }),
      96);
}

// A warp's lanes hold a tile, each with one logit eight times. The row's peak is 0.
constexpr detail::Softmax kSoftmax{0.0F, 1.0F / 0.7F};

__global__ void tile_mass_kernel(std::uint32_t* words) {
  const float logit = float_of(words[detail::grid_thread_id()]);
  const auto quick = detail::QuickSoftmax::of({0.0F, 1.0F / 0.7F});
  const detail::Key peak = detail::warp_max(detail::key_of(logit));
  const detail::Run run{logit, logit, logit, logit, logit, logit, logit, logit};
  words[detail::grid_thread_id()] = bits_of(quick.mass(
      detail::TileEntry{peak, detail::tile_weight(detail::TileWeigher(peak, quick.scale)(run))}));
}

TEST_P(QuickFunctions, TileMassesStayNearTheExactOnes) {
  Words words;
  std::vector<double> exact;
  for (int tile = 0; tile < kCount / detail::kWarpSize; ++tile) {
    const double depth = 25 * random.uniform();
    const double spread = std::exp2(random.integer(-12, 5));
    detail::Mass mass = 0;
    for (int lane = 0; lane < detail::kWarpSize; ++lane) {
      const auto logit = static_cast<float>(-depth - spread * random.uniform());
      words.push_back(bits_of(logit));
      mass += detail::kRunSize * kSoftmax.mass(logit);
    }
    exact.push_back(static_cast<double>(mass) / detail::kPeakMass);
  }
  const Words quick = run_kernel(*this, tile_mass_kernel,
                                 {.blocks = kCount / kThreads, .threads = kThreads}, words);
  for (std::size_t tile = 0; tile < exact.size(); ++tile) {
    const double mass = float_of(quick[tile * detail::kWarpSize]);
    ASSERT_LE(exact[tile], mass * (1 + detail::kQuickMassError));
    ASSERT_GE(exact[tile], (mass - detail::kRoundedOffATile) * (1 - detail::kQuickMassError));
  }
}

}  // namespace
}  // namespace moegraph::test
