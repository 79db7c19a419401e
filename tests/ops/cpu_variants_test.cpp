// The other tests run the fastest SIMD target on three threads. These tie every other target and
// thread count to those bits, and every architecture to the same digests of them.
//
// A digest changes with the results and with the random problems. After a deliberate change to
// either, take the new one from the failure, and confirm it with `make test-aarch64`.

#include <fmt/format.h>
#include <gtest/gtest.h>

#include "moegraph/detail/projections.h"
#include "moegraph/dispatch.h"
#include "ops/adjusted_calls.h"
#include "ops/experts_calls.h"
#include "ops/routing_calls.h"
#include "ops/sampling_calls.h"
#include "ops/widths/widths.h"

namespace moegraph::test {
namespace {

using Scored = std::pair<Sampled, Floats>;

// FNV-1a, over the bytes of each number from the lowest on.
class Digest {
 public:
  void add(std::uint64_t number) {
    for (int shift = 0; shift < 64; shift += 8) {
      value_ = (value_ ^ (number >> shift & 0xFF)) * 0x100000001B3;
    }
  }
  void add(const Ints& numbers) {
    for (const std::int64_t number : numbers) add(number);
  }
  void add(const Floats& numbers) {
    for (const std::uint32_t bits : bits_of(numbers)) add(bits);
  }
  void add(const reference::Gated& gated) { add_all(gated.ids, gated.weights, gated.status); }
  void add(const reference::Aligned& a) {
    add_all(a.sorted_ids, a.block_experts, a.total, a.counts, a.offsets, a.slots, a.invalid);
  }
  void add(const Sampled& sampled) { add_all(sampled.tokens, sampled.status); }
  void add(const Scored& scored) { add_all(scored.first, scored.second); }

  std::string hex() const { return fmt::format("{:016x}", value_); }

 private:
  void add_all(const auto&... fields) { (add(fields), ...); }

  std::uint64_t value_ = 0xCBF29CE484222325;
};

class CpuVariants : public testing::Test {
 protected:
  void TearDown() override { detail::use_row_kernels(*usual_); }

  template <class Run, class Compare>
  void expect_invariant(Run run, Compare compare) {
    detail::use_row_kernels(*usual_);
    Rig usual;
    const auto expected = run(usual);
    digest.add(expected);
    for (const detail::RowKernels* kernels : row_kernels_of_every_width()) {
      detail::use_row_kernels(*kernels);
      ASSERT_EQ(&detail::row_kernels(), kernels);
      for (const int threads : {1, 2, 7}) {
        SCOPED_TRACE(testing::Message() << kernels->name << " on " << threads << " threads");
        Rig rig(Device::cpu(), threads);
        compare(run(rig), expected);
      }
    }
  }

  template <class Call, class Problem, class Compare>
  void expect_invariant(const Problem& problem, Compare compare) {
    SCOPED_TRACE(problem);
    expect_invariant([&](Rig& rig) { return result_of<Call>(rig, problem); }, compare);
  }

  Random random{9};
  Digest digest;  // of every result so far

 private:
  const detail::RowKernels* usual_ = &detail::row_kernels();
};

constexpr auto kSameFields = [](const auto& a, const auto& b) { expect_same(a, b); };
constexpr auto kSameBits = [](const Floats& a, const Floats& b) {
  EXPECT_EQ(bits_of(a), bits_of(b));
};
constexpr auto kSameDraws = [](const Sampled& a, const Sampled& b) {
  EXPECT_EQ(a.tokens, b.tokens);
  EXPECT_EQ(a.status, b.status);
};

TEST_F(CpuVariants, Gate) {
  for (const int experts : {4, 12, 16, 60, 256, 1028}) {
    for (int round = 0; round < 6; ++round) {
      GateProblem problem = GateProblem::random(random, 40000 / (experts + 12), experts, 2);
      problem.settings.scoring = static_cast<Scoring>(round % 3);
      if (round >= 3) {
        problem.settings.groups = 2;
        problem.settings.top_groups = 1;
      }
      expect_invariant<GateCall>(problem, kSameFields);
    }
  }
  EXPECT_EQ(digest.hex(), "26466662e3470d87");
}

TEST_F(CpuVariants, Align) {
  for (const int experts : {8, 4096}) {
    expect_invariant<AlignCall>(AlignProblem::random(random, 12000, experts, 8), kSameFields);
  }
  EXPECT_EQ(digest.hex(), "7d0145ab6963cf5e");
}

TEST_F(CpuVariants, Combine) {
  constexpr int kHidden = 1029;
  const auto slots = random.integers(100 * 4, -1, 49);
  const Floats y = hostile_logits(random, 50, kHidden);
  const Floats weights = random.normals(100 * 4);
  for (const DType dtype : kFloatTypes) {
    const auto run = [&](Rig& rig) {
      Stage stage(rig, Layout::kMisaligned);
      const TensorView out = stage.output(dtype, {100, kHidden});
      combine(stage.floats(y, {50, kHidden}, dtype),
              {.sorted_ids = stage.ints(Ints(50), {50}),
               .slots = stage.ints({slots.begin(), slots.end()}, {100, 4})},
              stage.floats(weights, {100, 4}), out, rig.stream());
      return stage.read_floats(out);
    };
    expect_invariant(run, kSameBits);
  }
  EXPECT_EQ(digest.hex(), "48b2ce6a24101c90");
}

// How FP8, FP4 and int4 are stored.
constexpr std::array kCodeTypes{DType::kFloat8E4M3, DType::kUInt8, DType::kInt32};
constexpr int codes_per_byte(DType stored) { return stored == DType::kFloat8E4M3 ? 1 : 2; }

Floats products_of(Rig& rig, const TensorView& x, const TensorView& weights,
                   const std::optional<TensorView>& scales) {
  const Tensor out = rig.poisoned(x.dtype, {x.shape[0], weights.shape[1]});
  detail::linear(x, {weights, std::nullopt, scales}, {}, out, rig.stream());
  return rig.download_floats(out);
}

// Long rows, or enough of them for several runs of outputs. An expert gets 1 to 7 pairs.
TEST_F(CpuVariants, Experts) {
  for (const Weights weights : kAllWeights) {
    for (const DType dtype : kFloatTypes) {
      const bool is_wide = dtype == DType::kBFloat16 && static_cast<int>(weights) % 3 == 0;
      const ExpertsShape shape{
          .rows = 7, .experts = 4, .hidden = is_wide ? 32 : 288, .inner = is_wide ? 1056 : 32};
      ExpertsProblem problem = ExpertsProblem::random(random, shape, weights, dtype);
      for (int i = 0; i < 3; ++i) problem.x[i] = std::array{kInf, 1e-40F, -0.0F}[i];
      expect_invariant<ExpertsCall>(problem, kSameBits);
    }
  }
  for (const DType dtype : kFloatTypes) {
    const ExpertsShape odd{.rows = 5, .hidden = 77, .inner = 19};
    expect_invariant<ExpertsCall>(ExpertsProblem::random(random, odd, Weights::kRows, dtype),
                                  kSameBits);
  }
  EXPECT_EQ(digest.hex(), "429d2e314b77d38e");
}

// Each count of inputs takes other tiles. 19 outputs leave a partial tile, and 288 columns a
// partial step.
TEST_F(CpuVariants, ProductsOfEachCountOfInputs) {
  constexpr std::int64_t kOutputs = 19;
  constexpr std::int64_t kColumns = 288;
  Rig cpu;
  const auto expect_same_products = [&](DType dtype, const TensorView& weights,
                                        const std::optional<TensorView>& scales) {
    for (std::int64_t count = 1; count <= 9; ++count) {
      SCOPED_TRACE(testing::Message() << count << " by " << name_of(weights.dtype));
      const Tensor x =
          cpu.upload_floats(random.normals(count * kColumns), {count, kColumns}, dtype);
      expect_invariant([&](Rig& rig) { return products_of(rig, x, weights, scales); }, kSameBits);
    }
  };
  for (const DType dtype : kFloatTypes) {
    const Tensor weights =
        cpu.upload_floats(random.normals(kOutputs * kColumns), {1, kOutputs, kColumns}, dtype);
    expect_same_products(dtype, weights, std::nullopt);
  }
  const Tensor scales = cpu.upload(random.normals(kOutputs * 3), {1, kOutputs, 3});
  for (const DType stored : kCodeTypes) {
    const std::int64_t row_bytes = kColumns / codes_per_byte(stored);
    const auto numbers = random.integers(kOutputs * row_bytes, 0, 126);  // none is FP8's NaN
    const Tensor weights = cpu.upload(std::vector<std::uint8_t>(numbers.begin(), numbers.end()),
                                      {1, kOutputs, row_bytes / size_of(stored)}, stored);
    expect_same_products(DType::kFloat32, weights, scales);
  }
}

// Vectors decode by shuffling bytes. Each row of weights holds one byte among zeros, so that FP8's
// NaN hides no other code.
TEST_F(CpuVariants, EveryByteOfQuantizedWeightsAtEveryPlace) {
  constexpr std::int64_t kPlaces = 64;
  constexpr std::int64_t kRows = 256 * kPlaces;
  std::vector<std::uint8_t> bytes(kRows * kPlaces);
  for (std::int64_t row = 0; row < kRows; ++row) {
    bytes[row * kPlaces + row % kPlaces] = static_cast<std::uint8_t>(row / kPlaces);
  }
  Rig cpu;
  for (const DType stored : kCodeTypes) {
    const std::int64_t columns = kPlaces * codes_per_byte(stored);
    const Tensor x = cpu.upload(random.normals(columns), {1, columns});
    const Tensor weights = cpu.upload(bytes, {1, kRows, kPlaces / size_of(stored)}, stored);
    const Tensor scales =
        cpu.upload(random.normals(kRows * columns / 32), {1, kRows, columns / 32});
    expect_invariant([&](Rig& rig) { return products_of(rig, x, weights, scales); }, kSameBits);
  }
}

// A row on its own is shared among the threads, and one in a batch is not.
TEST_F(CpuVariants, SampleOneRow) {
  const SampleProblem batch = SampleProblem::random(random, 18, 70001);
  Rig rig;
  const Sampled expected = result_of<SampleCall>(rig, batch);
  for (std::int64_t row = 0; row < batch.rows(); ++row) {
    const Sampled alone = result_of<SampleCall>(rig, batch.only_row(row));
    EXPECT_EQ(alone.tokens[0], expected.tokens[row]) << "row " << row;
    EXPECT_EQ(alone.status[0], expected.status[row]) << "row " << row;
  }
}

TEST_F(CpuVariants, SampleAndFilterLogits) {
  for (const auto& [rows, columns] :
       {std::pair{300, 7}, {300, 41}, {200, 263}, {90, 4101}, {1, 70001}, {3, 70001}}) {
    const SampleProblem problem = SampleProblem::random(random, rows, columns);
    expect_invariant<FilterCall>(problem, kSameBits);
    expect_invariant<SampleCall>(problem, kSameDraws);
  }
  EXPECT_EQ(digest.hex(), "a68b4da5cb48d0c4");
}

TEST_F(CpuVariants, PenaltiesMaskAndLogProbabilities) {
  for (const int columns : {7, 41, 263, 1029, 4101, 9001}) {
    const AdjustedProblem problem = AdjustedProblem::unbiased(random, 18, columns);
    SCOPED_TRACE(problem.base);
    const auto run = [&](Rig& rig) {
      const ScoredCall call(rig, problem);
      call.launch();
      return Scored(call.read(), call.logprobs());
    };
    expect_invariant(run, [](const Scored& a, const Scored& b) {
      kSameDraws(a.first, b.first);
      kSameBits(a.second, b.second);
    });
  }
  EXPECT_EQ(digest.hex(), "08e3ed581dbca5a4");
}

}  // namespace
}  // namespace moegraph::test
