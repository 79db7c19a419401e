#include <gtest/gtest.h>

#include <bit>
#include <tuple>

#include "math/mass.h"
#include "math/noise.h"
#include "math/scores.h"
#include "ops/stage.h"

namespace moegraph::test {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();

double ulps_off(float actual, double exact) {
  if (std::isnan(actual)) return std::numeric_limits<double>::infinity();
  return std::abs(actual - exact) / std::ldexp(1.0, std::max(std::ilogb(exact), -126) - 23);
}

// The largest error over a spread of the floats between two of one sign, `from` nearer to zero.
template <class Actual, class Exact>
double worst_ulps(float from, float to, Actual actual, Exact exact) {
  const auto error = [&](float x) { return ulps_off(actual(x), exact(double{x})); };
  double worst = error(to);
  for (auto bits = std::bit_cast<std::uint32_t>(from); bits < std::bit_cast<std::uint32_t>(to);
       bits += 1009) {
    worst = std::max(worst, error(std::bit_cast<float>(bits)));
  }
  return worst;
}

TEST(Math, ExpIsWithinOneUlp) {
  const auto exact = [](double x) { return std::exp(x); };
  EXPECT_LT(worst_ulps(-0.0F, detail::kExpUnderflow, detail::exp_nonpositive, exact), 1);
  EXPECT_EQ(detail::exp_nonpositive(0), 1);
}

TEST(Math, ExpIsZeroExactlyWhereItWouldBeDenormal) {
  const float below = std::nextafter(detail::kExpUnderflow, -kInf);
  EXPECT_GE(std::exp(double{detail::kExpUnderflow}), 0x1p-126);
  EXPECT_LT(std::exp(double{below}), 0x1p-126);
  for (const float x : {below, -200.0F, -1e10F, -kLargest, -kInf, kNaN}) {
    EXPECT_EQ(bits_of({detail::exp_nonpositive(x)}), bits_of({0})) << x;
  }
}

TEST(Math, LogIsWithinOneAndAHalfUlps) {
  const auto exact = [](double x) { return std::log(x); };
  EXPECT_LT(worst_ulps(0x1p-149F, kLargest, detail::log_positive, exact), 1.5);
  EXPECT_EQ(detail::log_positive(1), 0);
}

TEST(Math, SigmoidsQuotientIsCorrectlyRounded) {
  const auto differs = [](float numerator, float decay) {
    return detail::sigmoid_quotient(numerator, 1 + decay) != numerator / (1 + decay) ? 1 : 0;
  };
  // Every decay from 1/2 up, where rounding is hardest, and a spread of the rest.
  int wrong = differs(0, 0) + differs(1, 0);
  for (auto bits = detail::bits_of(0x1p-126F); bits <= detail::bits_of(1);) {
    const float decay = detail::float_of(bits);
    wrong += differs(1, decay) + differs(decay, decay);
    bits += decay < 0x1p-24F ? 4096 : (decay < 0x1p-1F ? 64 : 1);
  }
  EXPECT_EQ(wrong, 0);
  for (const float x : {0.0F, -0.0F, 3.0F, -90.0F, kInf, -kInf, kNaN}) {
    EXPECT_EQ(bits_of({detail::sigmoid_by_fma(x)}), bits_of({detail::sigmoid(x)})) << x;
  }
}

TEST(Math, MassIsTheScaledWeightRoundedDown) {
  const detail::Softmax softmax{0};
  for (auto bits = detail::bits_of(-0.0F); bits < ~0U - 1009; bits += 1009) {
    const float x = detail::float_of(bits);
    ASSERT_EQ(softmax.mass(x), static_cast<detail::Mass>(softmax.weight(x) * 0x1p42F)) << x;
  }
}

TEST(Math, ScoresAreWithinThreeUlps) {
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const auto sqrt_softplus = [](double x) {
    return std::sqrt(x > 40 ? x : std::log1p(std::exp(x)));
  };
  for (const auto& [from, to] : {std::pair{0.0F, kLargest}, {-0.0F, -87.0F}}) {
    EXPECT_LT(worst_ulps(from, to, detail::sigmoid, sigmoid), 3);
    EXPECT_LT(worst_ulps(from, to, detail::sqrt_softplus, sqrt_softplus), 3);
  }
}

TEST(Math, KeysHaveTheOrderOfTheirValues) {
  Floats values = Random(7).normals(200);
  values.insert(values.end(), {kNaN, -kNaN, kInf, -kInf, kLargest, -kLargest, 0.0F, -0.0F,
                               0x1p-149F, -0x1p-149F});
  for (const float a : values) {
    EXPECT_GT(detail::key_of(a), detail::kNoKey);
    for (const float b : values) {
      ASSERT_EQ(detail::key_of(a) > detail::key_of(b),
                reference::outranks(reference::capped(a), reference::capped(b)))
          << a << " and " << b;
    }
  }
}

TEST(Math, IntegerMassesAreWithinAMillionthInTotalVariation) {
  for (const auto& [size, deviation, temperature] :
       {std::tuple{150000, 0.1F, 1.0F}, {150000, 3, 0.7F}, {1 << 20, 5, 1.3F}}) {
    const Floats logits = Random(8).normals(size, deviation);
    const reference::Kept exact = reference::kept(logits, {temperature}, TopPOver::kAll);
    const detail::Softmax softmax{logits[exact.tokens[0]], 1 / temperature};
    detail::Mass total = 0;
    for (const float logit : logits) total += softmax.mass(logit);
    double distance = 0;
    for (std::size_t i = 0; i < logits.size(); ++i) {
      const auto mass = static_cast<double>(softmax.mass(logits[exact.tokens[i]]));
      distance += std::abs(mass / static_cast<double>(total) - exact.probabilities[i]) / 2;
    }
    EXPECT_LT(distance, 1e-6) << "temperature " << temperature;
  }
}

TEST(Math, PhiloxGivesItsPublishedTestVectors) {
  using Words = detail::RandomWords;
  EXPECT_EQ(detail::philox({}, 0), (Words{0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}));
  EXPECT_EQ(detail::philox({~0U, ~0U, ~0U, ~0U}, ~0ULL),
            (Words{0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD}));
  EXPECT_EQ(detail::philox({0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344}, 0x299F31D0A4093822),
            (Words{0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1}));
}

TEST(Math, ExponentialNoiseIsPreciseAtBothEnds) {
  for (std::uint64_t step = 0; step <= 1U << 31; step += 1 + step / 4096) {
    for (const auto word : {static_cast<std::uint32_t>(step), ~static_cast<std::uint32_t>(step)}) {
      ASSERT_LT(ulps_off(detail::exponential(word), -std::log1p(-(word + 0.5) * 0x1p-32)), 4)
          << word;
    }
  }
}

}  // namespace
}  // namespace moegraph::test
