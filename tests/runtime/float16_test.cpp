#include "moegraph/detail/float16.h"

#include <gtest/gtest.h>

#include <cmath>

namespace moegraph::detail {
namespace {

template <class T>
class SixteenBitFloat : public testing::Test {
 protected:
  static constexpr int kFractionBits = std::is_same_v<T, Float16> ? 10 : 7;
  static constexpr int kBias = (1 << (14 - kFractionBits)) - 1;
  static constexpr int kInfinityBits = 0x7FFF >> kFractionBits << kFractionBits;
  static constexpr int kSign = 0x8000;

  // By IEEE 754's formula, which gives infinity's bits the power of two that rounding aims at.
  static double value_of(int bits) {
    const int exponent = bits >> kFractionBits;
    const int fraction = bits % (1 << kFractionBits);
    if (exponent == 0) return std::ldexp(fraction, 1 - kBias - kFractionBits);
    return std::ldexp(fraction + (1 << kFractionBits), exponent - kBias - kFractionBits);
  }

  static float widen(int bits) { return to_float(T{static_cast<std::uint16_t>(bits)}); }
  static int narrow(float value) { return from_float<T>(value).bits; }
};

using Formats = testing::Types<Float16, BFloat16>;
TYPED_TEST_SUITE(SixteenBitFloat, Formats);

TYPED_TEST(SixteenBitFloat, WidensEveryValueExactly) {
  for (int bits = 0; bits <= this->kInfinityBits; ++bits) {
    const float expected =
        bits == this->kInfinityBits ? kInfinity : static_cast<float>(this->value_of(bits));
    ASSERT_EQ(bits_of(this->widen(bits)), bits_of(expected)) << bits;
    ASSERT_EQ(bits_of(this->widen(bits | this->kSign)), bits_of(-expected)) << bits;
  }
  for (int bits = this->kInfinityBits + 1; bits < this->kSign; ++bits) {
    ASSERT_TRUE(std::isnan(this->widen(bits)) && std::isnan(this->widen(bits | this->kSign)));
  }
}

TYPED_TEST(SixteenBitFloat, RoundsToNearestEvenAtEveryBoundary) {
  for (int low = 0; low < this->kInfinityBits; ++low) {
    const auto middle = static_cast<float>((this->value_of(low) + this->value_of(low + 1)) / 2);
    for (const auto& [value, expected] : {std::pair{static_cast<float>(this->value_of(low)), low},
                                          {std::nextafter(middle, 0.0F), low},
                                          {middle, low + low % 2},
                                          {std::nextafter(middle, kInfinity), low + 1}}) {
      ASSERT_EQ(this->narrow(value), expected) << value;
      ASSERT_EQ(this->narrow(-value), expected | this->kSign) << value;
    }
  }
}

TYPED_TEST(SixteenBitFloat, OverflowsToInfinityAndHasOneNan) {
  EXPECT_EQ(this->narrow(kLargest), this->kInfinityBits);
  EXPECT_EQ(this->narrow(-kInfinity), this->kInfinityBits | this->kSign);
  EXPECT_TRUE(std::isnan(this->widen(this->narrow(kNan))));
  for (const std::uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFC00000U, 0xFFFFFFFFU}) {
    EXPECT_EQ(this->narrow(float_of(nan)), this->narrow(kNan));
    EXPECT_EQ(bits_of(from_float<float>(float_of(nan))), bits_of(kNan));
  }
}

}  // namespace
}  // namespace moegraph::detail
