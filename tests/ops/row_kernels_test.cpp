// Each SIMD routine against the portable one: at every width, at every length around its steps,
// and misaligned.

#include "simd/row_kernels.h"

#include <gtest/gtest.h>

#include <numeric>

#include "ops/stage.h"
#include "ops/widths/widths.h"

namespace moegraph::test {
namespace {

using detail::Key;
using detail::kPortableKernels;
using detail::RowKernels;

std::vector<const RowKernels*> vector_kernels() {
  std::vector<const RowKernels*> all = row_kernels_of_every_width();
  std::erase(all, &kPortableKernels);
  return all;
}

class RowKernelsTest : public testing::Test {
 protected:
  // `run` takes a table and some values, and gives something comparable.
  template <class Run>
  void expect_portable_results(Run run) {
    std::vector<int> sizes(70);
    std::iota(sizes.begin(), sizes.end(), 1);
    sizes.insert(sizes.end(), {128, 255, 256, 384, 1001, detail::kMaxMassRun});
    for (const int size : sizes) {
      for (int round = 0; round < 24; ++round) {
        const Floats values = hostile_logits(random_, 1, size + 1);
        const std::span<const float> misaligned = std::span(values).subspan(1);
        const auto expected = run(kPortableKernels, misaligned.data(), size);
        for (const RowKernels* kernels : vector_kernels()) {
          ASSERT_EQ(run(*kernels, misaligned.data(), size), expected)
              << kernels->name << " on " << testing::PrintToString(values);
        }
      }
    }
  }

  static detail::Softmax softmax_of(const float* values, int size) {
    const float peak = kPortableKernels.summarize(values, size).peak();
    return {std::max(peak, -detail::kLargest),
            size % 3 == 0 ? 1.0F : 7.0F / static_cast<float>(size)};
  }

  static std::vector<Key> keys_of(const RowKernels& kernels, const float* values, int size) {
    std::vector<Key> keys(size);
    kernels.keys(values, size, keys.data());
    return keys;
  }

 private:
  Random random_{12};
};

#ifdef __aarch64__
// Without it, the tests below would compare nothing.
TEST(RowKernels, NeonIsTheDefault) { EXPECT_STREQ(detail::row_kernels().name, "neon"); }
#endif

TEST(RowKernels, WidenEveryHalf) {
  std::vector<std::uint16_t> halves(65536 + 3);
  std::iota(halves.begin(), halves.end(), 0);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const auto widened = [&](const RowKernels& kernels) {
      Floats out(halves.size());
      kernels.widen(dtype, halves.data(), static_cast<int>(out.size()), out.data());
      for (float& value : out) value = detail::from_float<float>(value);
      return bits_of(out);
    };
    for (const RowKernels* kernels : row_kernels_of_every_width()) {
      EXPECT_EQ(widened(*kernels), widened(kPortableKernels)) << kernels->name;
    }
  }
}

TEST(RowKernels, NarrowAroundEveryTie) {
  Floats values(3, kNaN);
  for (std::uint64_t bits = 0; bits >> 32 == 0; bits += 1 << 12) {
    for (const int nudge : {-1, 0, 1}) {
      values.push_back(detail::float_of(static_cast<std::uint32_t>(bits + nudge)));
    }
  }
  for (const DType dtype : kFloatTypes) {
    const auto narrowed = [&](const RowKernels& kernels) {
      std::vector<std::uint32_t> out(values.size());
      kernels.narrow(values.data(), static_cast<int>(values.size()), dtype, out.data());
      return out;
    };
    const auto expected = narrowed(kPortableKernels);
    for (const RowKernels* kernels : vector_kernels()) {
      EXPECT_TRUE(narrowed(*kernels) == expected) << kernels->name << " to " << name_of(dtype);
    }
  }
}

TEST(RowKernels, AddRowsOfEveryLength) {
  constexpr int kRows = 5;
  Random random(4);
  for (int size = 1; size < 300; ++size) {
    Floats rows(static_cast<std::size_t>(kRows + 2) * (size + 1));
    for (float& value : rows) value = static_cast<float>(random.integer(-9999, 9999)) / 77;
    const auto added = [&](const RowKernels& kernels) {
      Floats sums(rows.end() - size, rows.end());
      kernels.add_rows(&rows[kRows], kRows, size, rows.data(), sums.data());
      return bits_of(sums);
    };
    for (const RowKernels* kernels : vector_kernels()) {
      ASSERT_EQ(added(*kernels), added(kPortableKernels)) << kernels->name << " on " << size;
    }
  }
}

TEST(RowKernels, NoiseIsPhilox) {
  Random random(3);
  for (int size = 1; size < 40; ++size) {
    const detail::Noise noise{random.bits(), random.bits(), static_cast<std::uint32_t>(size % 3)};
    const auto level = size % 2 == 0 ? detail::Noise::kTile : detail::Noise::kToken;
    const int first = random.integer(0, detail::kLastIndex);
    for (const RowKernels* kernels : row_kernels_of_every_width()) {
      std::vector<detail::RandomWords> words(size + detail::kSpill);
      kernels->noise(noise, level, first, size, words.data());
      for (int i = 0; i < size; ++i) ASSERT_EQ(words[i], noise.words(level, first + i));
    }
  }
}

TEST(RowKernels, ScoreFloatsOfEveryMagnitude) {
  Floats logits;
  for (std::uint64_t bits = 0; bits >> 32 == 0; bits += 4099) {
    logits.push_back(detail::float_of(static_cast<std::uint32_t>(bits)));
  }
  const auto size = static_cast<int>(logits.size());
  const auto scores = [&](const RowKernels& kernels) {
    Floats out(2 * logits.size());
    kernels.sigmoid(logits.data(), size, out.data());
    kernels.sqrt_softplus(logits.data(), size, &out[size]);
    return bits_of(out);
  };
  const auto masses = [&](const RowKernels& kernels) {
    std::vector<detail::Mass> sums;
    for (int i = size / 2 + 1; i + 37 <= size; i += 37) {
      sums.push_back(kernels.mass(&logits[i], 37, {0.0F}));
    }
    return sums;
  };
  const auto expected_scores = scores(kPortableKernels);
  const auto expected_masses = masses(kPortableKernels);
  for (const RowKernels* kernels : vector_kernels()) {
    EXPECT_TRUE(scores(*kernels) == expected_scores) << kernels->name;
    EXPECT_TRUE(masses(*kernels) == expected_masses) << kernels->name;
  }
}

// The vector loops sum masses in 32-bit halves. The peak fills one, and just under 2^-20 the other.
TEST(RowKernels, MassOfTheLongestRunDoesNotOverflow) {
  for (const float logit : {0.0F, -13.8631F}) {
    const Floats logits(detail::kMaxMassRun, logit);
    const detail::Softmax softmax{0.0F};
    for (const RowKernels* kernels : row_kernels_of_every_width()) {
      EXPECT_EQ(kernels->mass(logits.data(), detail::kMaxMassRun, softmax),
                detail::kMaxMassRun * softmax.mass(logit))
          << kernels->name << " at " << logit;
    }
  }
}

TEST_F(RowKernelsTest, SummarizeAndMass) {
  expect_portable_results([](const RowKernels& kernels, const float* values, int size) {
    const detail::Summary summary = kernels.summarize(values, size);
    return std::tuple(summary.largest, summary.has_nan,
                      kernels.mass(values, size, softmax_of(values, size)));
  });
}

TEST_F(RowKernelsTest, ScoresAndAccumulate) {
  expect_portable_results([](const RowKernels& kernels, const float* values, int size) {
    Floats out(std::size_t{4} * size, 0.3F);
    kernels.softmax(values, size, softmax_of(values, size), 3.0F, out.data());
    kernels.sigmoid(values, size, &out[size]);
    kernels.sqrt_softplus(values, size, &out[std::size_t{2} * size]);
    kernels.accumulate(values, size, 0.7F, &out[std::size_t{3} * size]);
    for (float& value : out) value = detail::from_float<float>(value);
    return bits_of(out);
  });
}

TEST_F(RowKernelsTest, FindKeepCutOffAndPartition) {
  expect_portable_results([](const RowKernels& kernels, const float* values, int size) {
    const float pivot = values[size / 2];
    std::vector<int> found(size);
    found.resize(kernels.find(values, size, pivot, found.data()));
    Floats kept(size + detail::kSpill);
    kept.resize(kernels.keep(values, size, pivot, kept.data()));
    Floats below(values, values + size);
    Floats above(size + detail::kSpill);
    const detail::Sides sides = kernels.partition(below.data(), size, pivot, above.data());
    above.resize(sides.above);
    below.resize(sides.below);
    Floats cut(size);
    kernels.cut_off(values, size, pivot, cut.data());
    return std::tuple(found, bits_of(kept), bits_of(cut), bits_of(above), bits_of(below));
  });
}

TEST_F(RowKernelsTest, KeysAndBestTwo) {
  expect_portable_results([](const RowKernels& kernels, const float* values, int size) {
    const std::vector<Key> keys = keys_of(kernels, values, size);
    const auto [first, second] = kernels.best_two(keys.data(), size);
    const Floats scores(std::reverse_iterator(values + size), std::reverse_iterator(values));
    std::vector<Key> biased(size);
    kernels.biased_keys(values, scores.data(), size, biased.data());
    return std::tuple(keys, biased, first, second);
  });
}

TEST_F(RowKernelsTest, TopWithAndWithoutDroppedKeys) {
  expect_portable_results([](const RowKernels& kernels, const float* values, int size) {
    std::vector<int> picks;
    for (const int k : {1, 2, 8, 9, 16, 17, 64}) {
      for (const int dropped : {0, size / 2, size - k}) {
        if (dropped < 0 || size - dropped < k) continue;
        std::vector<Key> keys = keys_of(kPortableKernels, values, size);
        std::fill_n(keys.begin(), dropped, detail::kNoKey);
        picks.resize(picks.size() + k);
        kernels.top(keys.data(), size, k, &picks[picks.size() - k]);
      }
    }
    return picks;
  });
}

}  // namespace
}  // namespace moegraph::test
