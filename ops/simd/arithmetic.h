#pragma once

// The kernels that compute. They mirror their namesakes in math/, rounding for rounding.

#include "simd/lanes.h"

namespace moegraph::detail::simd {
namespace {

// Several vectors in step: one exp is too long a chain for the processor to overlap with the next.
template <int kCount>
struct Bundle {
  Array<Floats, kCount> parts;

  HWY_INLINE static Bundle splat(float value) {
    Bundle all;
    for (Floats& part : all.parts) part = simd::splat(value);
    return all;
  }
  HWY_INLINE static Bundle fma(Bundle a, const Bundle& b, const Bundle& c) {
    for (int i = 0; i < kCount; ++i) a.parts[i] = hn::MulAdd(a.parts[i], b.parts[i], c.parts[i]);
    return a;
  }
};

// exp(x) * 2^kScale, where that is a normal number. An odd scale would round ties another way.
template <int kScale, int kCount>
HWY_INLINE HWY_FLATTEN Bundle<kCount> scaled_exp(Bundle<kCount> x) {
  static_assert(kScale % 2 == 0);
  const Floats shift = splat(kRoundingShift + kScale);
  Array<Words, kCount> exponents;
  for (int i = 0; i < kCount; ++i) {
    const Floats shifted = hn::MulAdd(x.parts[i], splat(kLog2E), shift);
    const Floats power = shifted - shift;
    x.parts[i] =
        hn::MulAdd(power, splat(-kLn2Low), hn::MulAdd(power, splat(-kLn2High), x.parts[i]));
    exponents[i] = hn::ShiftLeft<23>(hn::BitCast(kU, shifted));
  }
  x = exp_series(Bundle<kCount>{}, x);
  for (int i = 0; i < kCount; ++i) {
    x.parts[i] = hn::BitCast(kF, hn::BitCast(kU, x.parts[i]) + exponents[i]);
  }
  return x;
}

HWY_INLINE Floats exp_nonpositive(Floats x) {
  return hn::IfThenElseZero(x >= splat(kExpUnderflow), scaled_exp<0, 1>({x}).parts[0]);
}

HWY_INLINE Floats exponent(Floats logits, Softmax softmax) {
  return (capped(logits) - splat(softmax.peak)) * splat(softmax.inverse_temperature);
}

// log(1 + x) for x in [0, 1].
HWY_INLINE Floats log_one_plus(Floats x) {
  const Floats sum = splat(1) + x;
  const auto near_zero = sum <= splat(2 * kSqrtHalf);
  const Floats y = hn::IfThenElse(near_zero, x, sum * splat(0.5F) - splat(1));
  const Floats s = y / (splat(2) + y);
  const Floats z = s * s;
  Floats tail = hn::MulAdd(splat(2.0F / 9), z, splat(2.0F / 7));
  tail = hn::MulAdd(hn::MulAdd(tail, z, splat(2.0F / 5)), z, splat(2.0F / 3)) * z;
  const Floats log = hn::MulAdd(s, tail - y, y);
  return hn::IfThenElse(near_zero, log, splat(kLn2High) + (splat(kLn2Low) + log));
}

// Masses are summed as two limbs: 64-bit lanes are half as many, and AVX2 cannot convert to them.
class MassSum {
 public:
  template <int kCount>
  HWY_INLINE void add(Bundle<kCount> logits, Softmax softmax) {
    for (Floats& x : logits.parts) x = larger(splat(kMassless), exponent(x, softmax));
    for (const Floats scaled : scaled_exp<kHighBits>(logits).parts) {
      const Ints whole = truncated(scaled);
      high_ += hn::BitCast(kU, whole);
      const Floats fraction = scaled - hn::ConvertTo(kF, whole);
      low_ += hn::BitCast(kU, truncated(fraction * splat(1 << kLowBits)));
    }
  }

  HWY_INLINE Mass total() const {
    return hn::GetLane(hn::SumOfLanes(kWide, hn::ShiftLeft<kLowBits>(pairs(high_)) + pairs(low_)));
  }

 private:
  static constexpr int kHighBits = 20;
  static constexpr int kLowBits = 22;
  static constexpr float kMassless = -40.0F;  // stands in for NaN and all lower exponents
  static_assert(Mass{1} << (kHighBits + kLowBits) == static_cast<Mass>(kPeakMass));
  // No lane overflows: a high limb can reach 2^kHighBits, and a low one stays below 2^kLowBits.
  static_assert(kHighBits < kLowBits && kMaxMassRun / kLanes <= 1 << (32 - kLowBits));

  HWY_INLINE static hn::Vec<decltype(kWide)> pairs(Words limbs) {
    const auto both = hn::BitCast(kWide, limbs);
    return hn::ShiftRight<32>(both) + (both & hn::Set(kWide, 0xFFFFFFFFU));
  }

  Words high_ = hn::Zero(kU);
  Words low_ = hn::Zero(kU);
};

inline Mass mass(const float* values, int size, Softmax softmax) {
  constexpr int kCount = 4;
  MassSum sum;
  int i = 0;
  while (i + kCount * kLanes <= size) {
    Bundle<kCount> logits;
    for (Floats& part : logits.parts) {
      part = load(values + i);
      i += kLanes;
    }
    sum.add(logits, softmax);
  }
  for (; i + kLanes <= size; i += kLanes) sum.add<1>({load(values + i)}, softmax);
  if (i < size) sum.add<1>({load_tail(values + i, size - i)}, softmax);
  return sum.total();
}

inline void softmax(const float* logits, int size, Softmax softmax, float total, float* out) {
  transform(logits, size, out,
            [=](Floats x) { return exp_nonpositive(exponent(x, softmax)) / splat(total); });
}

inline void sigmoid(const float* logits, int size, float* out) {
  transform(logits, size, out, [](Floats x) {
    const Floats decay = exp_nonpositive(hn::Neg(hn::Abs(x)));
    return hn::IfThenElse(x >= splat(0), splat(1), decay) / (splat(1) + decay);
  });
}

inline void sqrt_softplus(const float* logits, int size, float* out) {
  transform(logits, size, out, [](Floats x) {
    const Floats decay = exp_nonpositive(hn::Neg(hn::Abs(x)));
    return hn::Sqrt(hn::IfThenElseZero(x > splat(0), capped(x)) + log_one_plus(decay));
  });
}

inline void accumulate(const float* values, int size, float weight, float* sums) {
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) {
    hn::StoreU(load(sums + i) + splat(weight) * load(values + i), kF, sums + i);
  }
  if (end < size) kTail.accumulate(values + end, size - end, weight, sums + end);
}

inline void multiply_add(const float* values, int size, float weight, float* sums) {
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) {
    hn::StoreU(hn::MulAdd(load(values + i), splat(weight), load(sums + i)), kF, sums + i);
  }
  if (end < size) kTail.multiply_add(values + end, size - end, weight, sums + end);
}

// Keeps kVectors of the sums in registers while it goes down the rows, and then fewer.
template <int kVectors = 8>
HWY_INLINE void add_columns(const float* rows, int count, int size, const float* weights,
                            float* sums, int first) {
  for (; first + kVectors * kLanes <= size; first += kVectors * kLanes) {
    Array<Floats, kVectors> parts;
    for (int i = 0; i < kVectors; ++i) parts[i] = load(sums + first + i * kLanes);
    const float* values = rows + first;
    for (int row = 0; row < count; ++row, values += size) {
      for (int i = 0; i < kVectors; ++i) {
        parts[i] = hn::MulAdd(load(values + i * kLanes), splat(weights[row]), parts[i]);
      }
    }
    for (int i = 0; i < kVectors; ++i) hn::StoreU(parts[i], kF, sums + first + i * kLanes);
  }
  if constexpr (kVectors > 1) add_columns<kVectors / 2>(rows, count, size, weights, sums, first);
}

inline void add_rows(const float* rows, int count, int size, const float* weights, float* sums) {
  add_columns(rows, count, size, weights, sums, 0);
  const int end = whole_vectors(size);
  for (int row = 0; end < size && row < count; ++row, rows += size) {
    kTail.multiply_add(rows + end, size - end, weights[row], sums + end);
  }
}

}  // namespace
}  // namespace moegraph::detail::simd
