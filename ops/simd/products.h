#pragma once

// The experts' products. They mirror math/weights.h, with a word of weights in each lane.

#include <cstring>
#include <utility>

#include "simd/lanes.h"

namespace moegraph::detail::simd {
namespace {

// A tile's sums stay in registers, of which AVX2 has 16 and the others 32.
inline constexpr int kTileOutputs = 4;
inline constexpr int kTileInputs = HWY_TARGET == HWY_AVX2 ? 2 : 4;
inline constexpr int kVectorsPerStep = kPartialSums / kLanes;
// The processor's own prefetcher follows too few rows at once, and stops at each page.
inline constexpr std::int64_t kPrefetchBytes = 4096;

// Calls `body.template operator()<i>()` for each i below kCount.
template <int kCount, class Body>
HWY_INLINE void unrolled(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) __attribute__((always_inline)) {
    (body.template operator()<kIndex>(), ...);
  }(std::make_integer_sequence<int, kCount>());
}

// A narrow float at the top of `bits`. Denormal operands are slow on some processors, so it is read
// as if it were normal. A denormal one is then twice that less the smallest normal, and no other
// gets smaller that way.
template <int kExponentBits, int kMantissaBits>
HWY_INLINE Floats narrow_float(Words bits) {
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  const Words fields =
      hn::Set(kU, ((1U << (kExponentBits + kMantissaBits)) - 1) << (23 - kMantissaBits));
  const Floats normal = hn::BitCast(
      kF, (hn::ShiftRight<8 - kExponentBits>(bits) & fields) + hn::Set(kU, (127U - kBias) << 23));
  const Floats denormal = hn::MulAdd(normal, splat(2), splat(-2.0F / (1 << kBias)));
  return hn::CopySignToAbs(hn::Min(normal, denormal), hn::BitCast(kF, bits));
}

// FP8's NaN comes out as a number: see `has_fp8_nan`.
template <Format F, int kAt>
HWY_INLINE Floats decode(Words words) {
  if constexpr (F == Format::kFloat32) {
    return hn::BitCast(kF, words);
  } else if constexpr (F == Format::kFloat16) {
    const Words half = kAt == 0 ? words & hn::Set(kU, 0xFFFF) : hn::ShiftRight<16>(words);
    const auto halves = hn::DemoteTo(hn::FixedTag<std::uint16_t, kLanes>(), hn::BitCast(kI, half));
    return hn::PromoteTo(kF, hn::BitCast(hn::FixedTag<hwy::float16_t, kLanes>(), halves));
  } else if constexpr (F == Format::kBFloat16) {
    return hn::BitCast(kF, kAt == 0 ? hn::ShiftLeft<16>(words) : words & hn::Set(kU, 0xFFFF0000U));
  } else if constexpr (F == Format::kFp8) {
    return narrow_float<4, 3>(hn::ShiftLeft<24 - 8 * kAt>(words));
  } else {
#if MOEGRAPH_LANES == 16
    static constexpr Array<float, 16> kFp4{0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                           -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    const Floats table = F == Format::kFp4 ? load(kFp4) : hn::Iota(kF, -8);
    return by_low_nibble(table, hn::ShiftRight<4 * kAt>(words));
#else
    if constexpr (F == Format::kFp4) return narrow_float<2, 1>(hn::ShiftLeft<28 - 4 * kAt>(words));
    const Ints twos_complement = hn::BitCast(kI, words ^ hn::Set(kU, 0x88888888U));
    return hn::ConvertTo(kF, hn::ShiftRight<28>(hn::ShiftLeft<28 - 4 * kAt>(twos_complement)));
#endif
  }
}

// Only in a NaN do the seven low bits of a byte carry when 1 is added.
HWY_INLINE Choice has_fp8_nan(Words words) {
  const Words carried = (words & hn::Set(kU, 0x7F7F7F7FU)) + hn::Set(kU, 0x01010101U);
  return hn::RebindMask(kF, (carried & hn::Set(kU, 0x80808080U)) != hn::Zero(kU));
}

// The sums of neighbouring lanes: those of `low`, and then those of `high`.
HWY_INLINE Floats add_neighbours(Floats low, Floats high) {
  return hn::ConcatEven(kF, high, low) + hn::ConcatOdd(kF, high, low);
}

// Multiplies kInputs inputs by kTileOutputs rows of weights.
template <Format F, int kInputs>
class Tile {
 public:
  HWY_INLINE Tile(const RowProduct& job, int first_output, int first_input)
      : job_(job), first_output_(first_output), first_input_(first_input) {
    for (int o = 0; o < kTileOutputs; ++o) {
      const int output = first_output + o < job.outputs ? first_output + o : job.outputs - 1;
      rows_[o] = job.weights + output * job.row_stride;
      scales_[o] = job.scales + std::int64_t{output} * job.blocks;
    }
  }

  // The partial sums are made one vector after another, which leaves the registers to the tile.
  HWY_INLINE void run(std::int64_t ahead) const {
    Array<Array<Floats, kTileOutputs * kVectorsPerStep>, kInputs> parts;
    const int whole_words = job_.row_bytes / 4;
    for (int part = 0; part < kVectorsPerStep; ++part) {
      Sums sums;
      for (auto& of_input : sums) {
        for (Floats& sum : of_input) sum = hn::Zero(kF);
      }
      int word = part * kLanes;
      for (; word + kLanes <= whole_words; word += kPartialSums) add<false>(word, ahead, sums);
      if (4 * word < job_.row_bytes) add<true>(word, ahead, sums);
      for (int n = 0; n < kInputs; ++n) {
        for (int o = 0; o < kTileOutputs; ++o) parts[n][o * kVectorsPerStep + part] = sums[n][o];
      }
    }
    for (int n = 0; n < kInputs; ++n) {
      Floats* const level = parts[n];
      unrolled<kSumLevels>([&]<int kLevel> __attribute__((always_inline)) {
        constexpr int kCount = kTileOutputs * kVectorsPerStep >> kLevel;
        if constexpr (kCount < 2) level[0] = add_neighbours(level[0], level[0]);
        for (int i = 0; i < kCount / 2; ++i)
          level[i] = add_neighbours(level[2 * i], level[2 * i + 1]);
      });
      hn::StoreU(level[0], kF, job_.sums[first_input_ + n] + job_.first_sum + first_output_);
    }
  }

 private:
  using Sums = Array<Array<Floats, kTileOutputs>, kInputs>;

  template <bool kIsTail>
  HWY_INLINE Words load_words(int o, int word, std::int64_t ahead) const {
    const char* const address = rows_[o] + std::int64_t{4} * word;
    if constexpr (kIsTail) {
      Array<std::uint32_t, kLanes> padded{};
      std::memcpy(padded, address, job_.row_bytes - 4 * word);
      return hn::LoadU(kU, padded);
    } else {
      // As an integer, since it may lie past the weights.
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(
          reinterpret_cast<const void*>(reinterpret_cast<std::intptr_t>(address) + ahead));
      return hn::BitCast(kU, hn::LoadU(hn::FixedTag<std::uint8_t, 4 * kLanes>(),
                                       reinterpret_cast<const std::uint8_t*>(address)));
    }
  }

  template <bool kIsTail>
  HWY_INLINE Floats scales_at(int o, int word) const {
    const int first = job_.block_of_word[word];
    const Ints places = hn::LoadU(kI, job_.block_of_word + word) - hn::Set(kI, first);
    const Floats scales =
        hn::TableLookupLanes(load(scales_[o] + first), hn::IndicesFromVec(kF, places));
    return kIsTail ? hn::IfThenElseZero(hn::FirstN(kF, job_.row_bytes / 4 - word), scales) : scales;
  }

  template <bool kIsTail>
  HWY_INLINE void add(int word, std::int64_t ahead, Sums& sums) const {
    const int offset = (word & -kPartialSums) * kPerWord<F> + word % kPartialSums;
    unrolled<kTileOutputs>([&]<int kOutput> __attribute__((always_inline)) {
      const Words words = load_words<kIsTail>(kOutput, word, ahead);
      Array<Floats, kInputs> parts;
      unrolled<kPerWord<F>>([&]<int kAt> __attribute__((always_inline)) {
        const Floats weights = decode<F, kAt>(words);
        for (int n = 0; n < kInputs; ++n) {
          const Floats x = load(job_.inputs[first_input_ + n] + offset + kAt * kPartialSums);
          if constexpr (kAt > 0) {
            parts[n] = hn::MulAdd(weights, x, parts[n]);
          } else {
            parts[n] = kIsQuantized<F> ? weights * x : hn::MulAdd(weights, x, sums[n][kOutput]);
          }
        }
      });
      if constexpr (kIsQuantized<F>) {
        Floats scales = scales_at<kIsTail>(kOutput, word);
        if (F == Format::kFp8) scales = hn::IfThenElse(has_fp8_nan(words), splat(kNan), scales);
        for (int n = 0; n < kInputs; ++n) parts[n] = hn::MulAdd(parts[n], scales, sums[n][kOutput]);
      }
      for (int n = 0; n < kInputs; ++n) sums[n][kOutput] = parts[n];
    });
  }

  const RowProduct& job_;
  int first_output_;
  int first_input_;
  Array<const char*, kTileOutputs> rows_;
  Array<const float*, kTileOutputs> scales_;
};

// Takes the inputs from `first` on, kInputs at a time and then fewer.
template <Format F, int kInputs>
HWY_INLINE void multiply_tiles(const RowProduct& job, int output, int first, std::int64_t ahead) {
  for (; first + kInputs <= job.count; first += kInputs)
    Tile<F, kInputs>(job, output, first).run(ahead);
  if constexpr (kInputs > 1) multiply_tiles<F, kInputs / 2>(job, output, first, ahead);
}

template <Format F>
HWY_NOINLINE void multiply_as(const RowProduct& given) {
  const RowProduct job = given;  // a copy, which no store can change
  const std::int64_t tile_bytes = std::int64_t{kTileOutputs} * job.row_bytes;
  const std::int64_t tiles_ahead = (kPrefetchBytes + tile_bytes - 1) / tile_bytes;
  for (int output = 0; output < job.outputs; output += kTileOutputs) {
    multiply_tiles<F, kTileInputs>(job, output, 0, tiles_ahead * kTileOutputs * job.row_stride);
  }
}

inline void multiply(const RowProduct& job) {
  with_format(job.format, [&]<Format F> { multiply_as<F>(job); });
}

}  // namespace
}  // namespace moegraph::detail::simd
