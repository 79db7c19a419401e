#pragma once

// The experts' products. They mirror math/weights.h, with a word of weights in each lane.

#include <cstring>
#include <utility>

#include "simd/decoders.h"

namespace moegraph::detail::simd {
namespace {

constexpr int smaller(int a, int b) { return a < b ? a : b; }

inline constexpr int kVectorsPerSum = kPartialSums / kLanes;
// A tile's partial sums usually get 16 vectors. AVX2 then keeps some in memory, which costs less
// than the waits for arithmetic in a smaller tile.
inline constexpr int kSumsPerTile = 16 / kVectorsPerSum;
inline constexpr int kLineBytes = 64;
inline constexpr int kWordsPerLine = kLineBytes / 4;
inline constexpr int kWordsPerPage = 1024;
inline constexpr int kWidestCachedInput = 2048;  // floats that stay in L1 beside the weights

// Rows count for more than inputs, since the processor fetches each row as a stream of its own. An
// input that has to wait for another pass finds the weights in the cache. With 8 lanes such a pass
// is slow, so more inputs share the first.
constexpr int most_inputs(Format format) {
  if (kLanes == 8) return 4;
  return is_quantized(format) || kSumsPerTile > 2 ? 2 : 1;
}

// Four wide inputs overflow L1. So four inputs get a double tile, where two rows share their loads.
constexpr int most_rows(int inputs) { return inputs == 4 ? 2 : smaller(kSumsPerTile / inputs, 4); }

// Calls `body.template operator()<i>()` for each i below kCount.
template <int kCount, class Body>
HWY_INLINE void unrolled(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) __attribute__((always_inline)) {
    (body.template operator()<kIndex>(), ...);
  }(std::make_integer_sequence<int, kCount>());
}

// Multiplies kInputs inputs by kRows rows of weights.
template <Format F, int kInputs, int kRows>
class Tile {
 public:
  using Outputs = Array<int, kRows>;

  HWY_INLINE Tile(const RowProduct& job, int first_input) : job_(job), first_input_(first_input) {
    for (int n = 0; n < kInputs; ++n) inputs_[n] = job.inputs[first_input + n];
  }

  // Near the end of its streams, with `left` bytes to go, it prefetches the start of the next
  // product's. Those lie `jump` bytes past that end.
  HWY_INLINE void aim_prefetches(std::int64_t left, std::int64_t jump) {
    const int ahead = job_.prefetch_bytes / kRows;
    lines_ahead_ = ahead + (left <= ahead + job_.row_bytes / 2 ? jump : 0);
    pages_ahead_ = kPagePrefetchBytes + (left <= kPagePrefetchBytes ? jump : 0);
  }

  HWY_INLINE void run(const Outputs& outputs) const {
    Sums sums;
    for (Floats& sum : sums) sum = hn::Zero(kF);
    const int whole = job_.row_bytes / (4 * kPartialSums) * kPartialSums;  // words, in whole steps
    for (int page = 0; page < whole; page += kWordsPerPage) {
      prefetch_pages(outputs, page);
      const int end = smaller(page + kWordsPerPage, whole);
      for (int word = page; word < end; word += kPartialSums) add_step<false>(outputs, word, sums);
    }
    if (4 * whole < job_.row_bytes) add_step<true>(outputs, whole, sums);

    unrolled<kSumLevels>([&]<int kLevel> __attribute__((always_inline)) {
      constexpr int kCount = kVectors >> kLevel;
      if constexpr (kCount < 2) sums[0] = add_neighbours<kLevel>(sums[0], sums[0]);
      unrolled<kCount / 2>([&]<int kAt> __attribute__((always_inline)) {
        sums[kAt] = add_neighbours<kLevel>(sums[2 * kAt], sums[2 * kAt + 1]);
      });
    });
    Array<float, kLanes> totals;
    hn::StoreU(sums[0], kF, totals);
    for (int at = 0; at < kRows * kInputs; ++at) {
      job_.sums[first_input_ + at % kInputs][job_.first_sum + outputs[at / kInputs]] = totals[at];
    }
  }

 private:
  static constexpr int kVectors = kRows * kInputs * kVectorsPerSum;
  using Sums = Array<Floats, kVectors>;  // by row, then by input

  // A page's first line also waits for the page tables, so one line goes much further ahead.
  static constexpr int kPagePrefetchBytes = 16 << 10;

  HWY_INLINE const char* address_of(int output, int word) const {
    return job_.weights + output * job_.row_stride + std::int64_t{4} * word;
  }

  HWY_INLINE void prefetch_pages(const Outputs& outputs, int word) const {
    for (const int output : outputs) {
      __builtin_prefetch(address_of(output, word) + pages_ahead_, 0, kToSecondCache);
    }
  }

  HWY_INLINE void prefetch_lines(const Outputs& outputs, int word) const {
    for (int line = word; line < word + kPartialSums; line += kWordsPerLine) {
      for (const int output : outputs) __builtin_prefetch(address_of(output, line) + lines_ahead_);
    }
  }

  template <bool kIsTail>
  HWY_INLINE void add_step(const Outputs& outputs, int word, Sums& sums) const {
    if (job_.prefetch_bytes > 0) prefetch_lines(outputs, word);
    unrolled<kVectorsPerSum>([&]<int kPart> __attribute__((always_inline)) {
      if (kIsTail && 4 * (word + kPart * kLanes) >= job_.row_bytes) return;
      add<kIsTail, kPart>(outputs, word, sums);
    });
  }

  // Adds a vector of words from each row.
  template <bool kIsTail, int kPart>
  HWY_INLINE void add(const Outputs& outputs, int step_word, Sums& sums) const {
    const int word = step_word + kPart * kLanes;
    const std::int64_t offset = std::int64_t{step_word} * per_word(F) + kPart * kLanes;
    Floats* const own = sums + kPart;
    Array<Words, kRows> words;
    for (int row = 0; row < kRows; ++row) {
      words[row] = load_words<kIsTail>(address_of(outputs[row], word), word);
    }
    Array<Floats, kRows * kInputs> parts;
    unrolled<per_word(F)>([&]<int kAt> __attribute__((always_inline)) {
      for (int n = 0; n < kInputs; ++n) {
        const Floats x = in_a_register(load(inputs_[n] + offset + kAt * kPartialSums));
        for (int row = 0, at = n; row < kRows; ++row, at += kInputs) {
          const Floats weights = decode<F, kAt>(words[row]);
          if constexpr (kAt > 0) {
            parts[at] = hn::MulAdd(weights, x, parts[at]);
          } else {
            parts[at] =
                is_quantized(F) ? weights * x : hn::MulAdd(weights, x, own[at * kVectorsPerSum]);
          }
        }
      }
    });
    for (int at = 0; at < kRows * kInputs; ++at) {
      if constexpr (is_quantized(F)) {
        const Floats scales = load_scales<kIsTail>(outputs[at / kInputs], word);
        parts[at] = hn::MulAdd(parts[at], scales, own[at * kVectorsPerSum]);
      }
      own[at * kVectorsPerSum] = parts[at];
    }
  }

  template <bool kIsTail>
  HWY_INLINE Words load_words(const char* address, int word) const {
    if (kIsTail && 4 * (word + kLanes) > job_.row_bytes) {
      Array<std::uint32_t, kLanes> padded{};
      std::memcpy(padded, address, job_.row_bytes - 4 * word);
      return hn::LoadU(kU, padded);
    }
    const auto* const bytes = reinterpret_cast<const std::uint8_t*>(address);
    return in_a_register(
        hn::BitCast(kU, hn::LoadU(hn::FixedTag<std::uint8_t, 4 * kLanes>(), bytes)));
  }

  // The scale of each lane. Blocks are multiples of kScaleWidth wide, so each 16 bytes have one.
  template <bool kIsTail>
  HWY_INLINE Floats load_scales(int output, int word) const {
    const float* const row = job_.scales + std::int64_t{output} * job_.blocks;
    const int* const blocks = job_.block_of_word + word;
    Floats scales;
    if constexpr (kLanes * per_word(F) <= kScaleWidth) {
      scales = splat(row[blocks[0]]);
    } else if constexpr (kLanes == 8) {
      scales = hn::ConcatUpperLower(kF, splat(row[blocks[kLanes / 2]]), splat(row[blocks[0]]));
    } else {
      const Ints places = hn::LoadU(kI, blocks) - hn::Set(kI, blocks[0]);
      scales = hn::TableLookupLanes(load(row + blocks[0]), hn::IndicesFromVec(kF, places));
    }
    return kIsTail ? hn::IfThenElseZero(hn::FirstN(kF, job_.row_bytes / 4 - word), scales) : scales;
  }

  const RowProduct& job_;
  int first_input_;
  std::int64_t lines_ahead_ = 0;
  std::int64_t pages_ahead_ = 0;
  Array<const float*, kInputs> inputs_;
};

// Takes the inputs from `first` on, while kInputs are left.
//
// A tile's rows come from equal parts of the weights, so that each part is read from front to
// back. Neighbouring rows would defeat the processor's prefetcher, and take twice as long.
template <Format F, int kInputs, int kRows>
HWY_NOINLINE void run_tiles(const RowProduct job, int first) {
  const int tiles = (job.outputs + kRows - 1) / kRows;
  const int lines_per_tile = (job.upcoming_bytes / kLineBytes + tiles - 1) / tiles;
  const char* const end = job.weights + tiles * job.row_stride;  // of the first stream
  const std::int64_t jump = job.next_weights != nullptr ? job.next_weights - end : 0;
  for (; first + kInputs <= job.count; first += kInputs) {
    Tile<F, kInputs, kRows> tile(job, first);
    for (int at = 0; at < tiles; ++at) {
      Array<int, kRows> outputs;
      for (int row = 0; row < kRows; ++row)
        outputs[row] = smaller(row * tiles + at, job.outputs - 1);
      // Each tile prefetches its share of the next product's scales.
      for (int line = 0; is_quantized(F) && line < lines_per_tile; ++line) {
        __builtin_prefetch(job.upcoming + (at * lines_per_tile + line) * kLineBytes, 0,
                           kToSecondCache);
      }
      tile.aim_prefetches((tiles - at) * job.row_stride, jump);
      tile.run(outputs);
    }
  }
}

// Takes the inputs from `first` on, kInputs at a time and then fewer.
template <Format F, int kInputs>
void multiply_as(const RowProduct& job, int first = 0) {
  // Each row is a stream from memory. With 16 lanes, one input on plain weights has so little
  // arithmetic that memory sets the pace, and then two streams are faster than four. But a wide
  // input does not stay in the first cache, so four rows share each of its loads.
  if constexpr (kLanes == 16 && kInputs == 1 && !is_quantized(F)) {
    const bool is_narrow = job.row_bytes / 4 * per_word(F) <= kWidestCachedInput;
    if (is_narrow) return run_tiles<F, 1, 2>(job, first);
  }
  run_tiles<F, kInputs, most_rows(kInputs)>(job, first);
  if constexpr (kInputs > 1) {
    if (const int left = job.count % kInputs) multiply_as<F, kInputs / 2>(job, job.count - left);
  }
}

inline void multiply(const RowProduct& job) {
  with_format(job.format, [&]<Format F> { multiply_as<F, most_inputs(F)>(job); });
}

}  // namespace
}  // namespace moegraph::detail::simd
