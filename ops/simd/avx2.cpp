// Compiled for AVX2. It calls no inline function that other files share, or the linker could hand
// this file's copy to a processor without AVX2: tails go through kPortableKernels.

#define HWY_COMPILE_ONLY_STATIC
#include <hwy/highway.h>

#include "simd/row_kernels.h"

static_assert(HWY_TARGET == HWY_AVX2, "the same bits need a MulAdd that is fused");

namespace moegraph::detail {
namespace avx2 {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int kLanes = 8;
constexpr hn::FixedTag<float, kLanes> kF;
constexpr hn::FixedTag<std::int32_t, kLanes> kI;
constexpr hn::FixedTag<std::uint32_t, kLanes> kU;
using Floats = hn::Vec<decltype(kF)>;

constexpr const RowKernels& kTail = kPortableKernels;

struct Lanes {
  static Floats splat(float value) { return hn::Set(kF, value); }
  static Floats fma(Floats a, Floats b, Floats c) { return hn::MulAdd(a, b, c); }
};

Floats splat(float value) { return Lanes::splat(value); }
Floats load(const float* values) { return hn::LoadU(kF, values); }
int whole_vectors(int size) { return size / kLanes * kLanes; }

// These mirror their namesakes in math/, operation for operation.
Floats capped(Floats x) { return hn::IfThenElse(x > splat(kLargest), splat(kLargest), x); }

HWY_INLINE Floats exp_nonpositive(Floats x) {
  const Floats shifted = hn::MulAdd(x, splat(kLog2E), splat(kRoundingShift));
  const Floats power = shifted - splat(kRoundingShift);
  const Floats r = hn::MulAdd(power, splat(-kLn2Low), hn::MulAdd(power, splat(-kLn2High), x));
  const auto bits =
      hn::BitCast(kU, exp_series(Lanes{}, r)) + hn::ShiftLeft<23>(hn::BitCast(kU, shifted));
  return hn::IfThenElseZero(x >= splat(kExpUnderflow), hn::BitCast(kF, bits));
}

HWY_INLINE Floats weight(Floats capped_logits, Softmax softmax) {
  return exp_nonpositive((capped_logits - splat(softmax.peak)) *
                         splat(softmax.inverse_temperature));
}

void widen(DType dtype, const void* source, int size, float* out) {
  const auto* halves = static_cast<const std::uint16_t*>(source);
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) {
    const auto bits = hn::LoadU(hn::FixedTag<std::uint16_t, kLanes>(), halves + i);
    const Floats wide =
        dtype == DType::kBFloat16
            ? hn::BitCast(kF, hn::ShiftLeft<16>(hn::PromoteTo(kU, bits)))
            : hn::PromoteTo(kF, hn::BitCast(hn::FixedTag<hwy::float16_t, kLanes>(), bits));
    hn::StoreU(wide, kF, out + i);
  }
  kTail.widen(dtype, halves + end, size - end, out + end);
}

Summary summarize(const float* values, int size) {
  const int end = whole_vectors(size);
  Summary summary = kTail.summarize(values + end, size - end);
  Floats largest = splat(summary.largest);
  auto nans = hn::FirstN(kF, 0);
  for (int i = 0; i < end; i += kLanes) {
    const Floats x = load(values + i);
    nans = hn::Or(nans, hn::IsNaN(x));
    largest = hn::Max(x, largest);  // on x86 a NaN yields the second operand
  }
  summary.largest = hn::GetLane(hn::MaxOfLanes(kF, largest));
  summary.has_nan |= !hn::AllFalse(kF, nans);
  return summary;
}

// AVX2 cannot convert to 64-bit integers, so each mass is summed as two limbs of 21 bits.
Mass mass(const float* values, int size, float floor, Softmax softmax) {
  constexpr int kLimbBits = 21;
  constexpr float kLimb = 1 << kLimbBits;
  static_assert(kLimb * kLimb == kPeakMass && kMaxMassRun / kLanes < 1 << (31 - kLimbBits));
  const int end = whole_vectors(size);
  auto high = hn::Zero(kI);
  auto low = hn::Zero(kI);
  for (int i = 0; i < end; i += kLanes) {
    const Floats x = capped(load(values + i));
    const Floats scaled = hn::IfThenElseZero(x >= splat(floor), weight(x, softmax)) * splat(kLimb);
    const Floats whole = hn::Trunc(scaled);
    high += hn::ConvertTo(kI, whole);
    low += hn::ConvertTo(kI, (scaled - whole) * splat(kLimb));
  }
  Mass sum = kTail.mass(values + end, size - end, floor, softmax);
  for (int lane = 0; lane < kLanes; ++lane) {
    sum +=
        (static_cast<Mass>(hn::ExtractLane(high, lane)) << kLimbBits) + hn::ExtractLane(low, lane);
  }
  return sum;
}

int find(const float* values, int size, float floor, int* indices) {
  const int end = whole_vectors(size);
  int count = 0;
  for (int i = 0; i < end; i += kLanes) {
    std::uint8_t hits[8];  // NOLINT(*-avoid-c-arrays): Highway asks for 8 bytes
    hn::StoreMaskBits(kF, load(values + i) >= splat(floor), hits);
    for (unsigned rest = hits[0]; rest != 0; rest &= rest - 1) {
      indices[count++] = i + __builtin_ctz(rest);
    }
  }
  for (int i = end; i < size; ++i) {
    if (values[i] >= floor) indices[count++] = i;
  }
  return count;
}

void softmax(const float* logits, int size, Softmax softmax, float total, float* out) {
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) {
    hn::StoreU(weight(capped(load(logits + i)), softmax) / splat(total), kF, out + i);
  }
  kTail.softmax(logits + end, size - end, softmax, total, out + end);
}

void sigmoid(const float* logits, int size, float* out) {
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) {
    const Floats x = load(logits + i);
    const Floats decay = exp_nonpositive(hn::Neg(hn::Abs(x)));
    hn::StoreU(hn::IfThenElse(x >= splat(0), splat(1), decay) / (splat(1) + decay), kF, out + i);
  }
  kTail.sigmoid(logits + end, size - end, out + end);
}

void keys(const float* values, int size, Key* out) {
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) {
    const Floats x = load(values + i);
    const auto bits = hn::BitCast(kI, capped(x) + splat(0));
    const auto flip = hn::BitCast(kU, hn::BroadcastSignBit(bits)) | hn::Set(kU, kKeySign);
    const auto nan = hn::RebindMask(kU, hn::IsNaN(x));
    hn::StoreU(hn::IfThenElse(nan, hn::Set(kU, kNanKey), hn::BitCast(kU, bits) ^ flip), kU,
               out + i);
  }
  kTail.keys(values + end, size - end, out + end);
}

int best(const Key* keys, int size) {
  if (size < kLanes) return kTail.best(keys, size);
  const int last = size - kLanes;  // this vector may overlap the one before, which does no harm
  auto top = hn::LoadU(kU, keys + last);
  for (int i = 0; i < last; i += kLanes) top = hn::Max(top, hn::LoadU(kU, keys + i));
  top = hn::MaxOfLanes(kU, top);
  int start = 0;
  while (start < last && hn::AllFalse(kU, hn::LoadU(kU, keys + start) == top)) start += kLanes;
  start = HWY_MIN(start, last);
  return start + static_cast<int>(hn::FindFirstTrue(kU, hn::LoadU(kU, keys + start) == top));
}

void accumulate(const float* values, int size, float weight, float* sums) {
  const int end = whole_vectors(size);
  for (int i = 0; i < end; i += kLanes) {
    hn::StoreU(load(sums + i) + splat(weight) * load(values + i), kF, sums + i);
  }
  kTail.accumulate(values + end, size - end, weight, sums + end);
}

}  // namespace
}  // namespace avx2

const RowKernels kAvx2Kernels = {"avx2",     avx2::widen,     avx2::summarize, avx2::mass,
                                 avx2::find, avx2::softmax,   avx2::sigmoid,   avx2::keys,
                                 avx2::best, avx2::accumulate};

}  // namespace moegraph::detail
