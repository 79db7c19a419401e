#include <cmath>
#include <numeric>

#include "moegraph/detail/projections.h"
#include "ops/experts_calls.h"
#include "ops/refusals.h"

namespace moegraph::test {
namespace {

class Experts : public BackendTest {
 protected:
  ExpertsProblem make(const ExpertsShape& shape = {}, Weights stored = Weights::kRows,
                      DType dtype = DType::kFloat32) {
    return ExpertsProblem::random(random, shape, stored, dtype);
  }

  // It is near the reference, and has the bits that the CPU gives on contiguous tensors.
  void check(const ExpertsProblem& problem) {
    SCOPED_TRACE(problem);
    const Floats actual = result_of<ExpertsCall>(*this, problem);
    const reference::Doubles expected = problem.expected();
    double gap = 0;
    double size = 0;
    for (std::size_t i = 0; i < actual.size(); ++i) {
      gap = std::hypot(gap, actual[i] - expected[i]);
      size = std::hypot(size, expected[i]);
    }
    // The hidden state and the result are each rounded to the dtype.
    const double rounding = problem.dtype == DType::kFloat32   ? 0x1p-20
                            : problem.dtype == DType::kFloat16 ? 0x1p-10
                                                               : 0x1p-7;
    EXPECT_LE(gap, rounding * size);
    EXPECT_EQ(bits_of(actual), bits_of(on_the_cpu(problem)));
  }

  static Floats on_the_cpu(ExpertsProblem problem) {
    problem.layout = Layout::kContiguous;
    if (problem.stored < Weights::kFp8) problem.stored = Weights::kRows;
    Rig cpu;
    return result_of<ExpertsCall>(cpu, problem);
  }

  Random random{17};
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Experts);

TEST_P(Experts, EveryFormatAndDtype) {
  for (const Weights stored : kAllWeights) {
    for (const DType dtype : kFloatTypes) check(make({.hidden = 96}, stored, dtype));
  }
}

// Each loop takes several turns, and ends in a partial one.
TEST_P(Experts, LongRows) {
  for (const Weights stored :
       {Weights::kRows, Weights::kTransposed, Weights::kFp8, Weights::kInt4}) {
    for (const std::int64_t rows : {1, 2}) {
      check(make({.rows = rows, .k = 1, .experts = 1, .hidden = 608}, stored, DType::kBFloat16));
    }
  }
}

TEST_P(Experts, OddSizesAndAnyStrides) {
  for (const Layout layout : kLayouts) {
    for (const Weights stored : {Weights::kRows, Weights::kInterleavedTransposed, Weights::kFp4}) {
      const ExpertsShape odd{.hidden = 67, .inner = layout == Layout::kContiguous ? 1 : 13};
      ExpertsProblem problem =
          make(stored == Weights::kFp4 ? ExpertsShape{} : odd, stored, DType::kFloat16);
      problem.layout = layout;
      check(problem);
    }
  }
  ExpertsProblem no_gate = make({}, Weights::kTransposed, DType::kBFloat16);
  no_gate.is_gated = false;
  check(no_gate);
  check(make({.hidden = 24, .inner = 8}, Weights::kInterleavedTransposed, DType::kBFloat16));
  check(make({.hidden = 12, .inner = 4}));  // aligned, with a partial tile
}

TEST_P(Experts, Activations) {
  const std::vector<ExpertsOptions> choices{
      {.activation = Activation::kGeluTanh},
      {.activation = Activation::kRelu2, .gate_limit = 1},
      {.alpha = 1.702F, .gate_limit = 0.5F, .up_limit = 0.7F, .up_offset = 1}};
  for (const ExpertsOptions& options : choices) {
    ExpertsProblem problem = make();
    problem.options = options;
    check(problem);
    problem.is_gated = false;
    if (options.up_offset == 0) check(problem);
  }
}

// Enough pairs for two chunks on either device, and for jobs of every size.
TEST_P(Experts, ARowHasTheSameBitsAloneAndInAnyBatch) {
  const ExpertsProblem problem = make(
      {.rows = device().is_cuda() ? 27 : 110, .k = 10, .experts = 70, .hidden = 16, .inner = 8},
      Weights::kRows, DType::kBFloat16);
  const Floats together = result_of<ExpertsCall>(*this, problem);
  EXPECT_EQ(bits_of(together), bits_of(on_the_cpu(problem)));
  for (const std::int64_t row : {std::int64_t{0}, std::int64_t{13}, problem.shape.rows - 1}) {
    EXPECT_EQ(bits_of(result_of<ExpertsCall>(*this, problem.only_row(row))),
              bits_of(row_of(together, row, 16)));
  }
}

// With AVX-512, a lone input past 2,048 columns gets other tiles. 19 outputs leave a partial one.
TEST(ExpertsOnCpu, AWideRowHasTheSameBitsAloneAndInABatch) {
  Random random(17);
  Rig cpu;
  for (const DType dtype : kFloatTypes) {
    const ExpertsProblem problem = ExpertsProblem::random(
        random, {.rows = 3, .k = 1, .experts = 1, .hidden = 2085, .inner = 19}, Weights::kRows,
        dtype);
    const Floats together = result_of<ExpertsCall>(cpu, problem);
    for (std::int64_t row = 0; row < 3; ++row) {
      EXPECT_EQ(bits_of(result_of<ExpertsCall>(cpu, problem.only_row(row))),
                bits_of(row_of(together, row, 2085)))
          << problem;
    }
  }
}

// Threads then share out the experts, so one's range may start or end within a matrix.
TEST(ExpertsOnCpu, ALoneRowHasTheBitsOfABatchOnAnyNumberOfThreads) {
  Random random(17);
  Rig cpu;
  for (const Weights stored : kAllWeights) {
    ExpertsProblem problem = ExpertsProblem::random(
        random, {.rows = 2, .k = 8, .experts = 7, .hidden = 608, .inner = 96}, stored,
        DType::kBFloat16);
    std::ranges::copy(Ints{4, 0, 6, -1, 2, 4, 1, 5}, problem.ids.begin());
    const Floats expected = row_of(result_of<ExpertsCall>(cpu, problem), 0, 608);
    for (int threads = 1; threads <= 6; ++threads) {
      Rig rig(Device::cpu(), threads);
      EXPECT_EQ(bits_of(result_of<ExpertsCall>(rig, problem.only_row(0))), bits_of(expected))
          << problem << " on " << threads << " threads";
    }
  }
}

// Whatever it has no business reading is NaN.
TEST_P(Experts, WildIdsAndPaddedRowsAddNothing) {
  ExpertsProblem problem = make({.rows = 5, .k = 3});
  problem.ids = {0, -1, 3, INT64_MIN, (1LL << 32) + 1, -2, 2, 9, 2, 1, 1, 1, 2, 2, 77};
  problem.padding = {.num_valid = 4, .on_device = true, .is_padding = {0, 0, 0, 1, 0}};
  for (const int pair : {1, 2, 3, 4, 5, 7, 9, 12}) problem.weights[pair] = kNaN;
  for (const int row : {1, 3, 4}) std::fill_n(problem.x.begin() + row * 32L, 32, kNaN);
  for (ProjectionData* data : {&problem.gate, &problem.up, &problem.down}) {
    std::fill_n(data->exact.weights.begin() + 32L * 32, 32 * 32, kNaN);
  }
  check(problem);
  const ExpertsCall call(*this, problem);
  call.launch();
  EXPECT_THAT(call.stage.read_ints(call.out.invalid_ids), testing::ElementsAre(1, 3, 1, 0, 0));
  EXPECT_THAT(bits_of(row_of(call.read(), 4, 32)), testing::Each(0));
}

TEST_P(Experts, ANanRowGivesNanAndHarmsNoOther) {
  for (const Activation activation :
       {Activation::kSilu, Activation::kGeluTanh, Activation::kRelu2}) {
    ExpertsProblem problem = make({.experts = 1});
    problem.options = {.activation = activation, .gate_limit = 1, .up_limit = 1};
    const Floats sound = on_the_cpu(problem);
    problem.x[40] = -kNaN;
    const Floats actual = result_of<ExpertsCall>(*this, problem);
    EXPECT_EQ(bits_of(row_of(actual, 1, 32)), bits_of(Floats(32, kNaN)));
    for (const int row : {0, 2}) EXPECT_EQ(row_of(actual, row, 32), row_of(sound, row, 32));
  }
}

// Each row of weights holds one code at one place. A row of ones then reads it back.
TEST_P(Experts, EveryCodeAndScaleIsDecodedExactly) {
  const auto expect_values = [&](const TensorView& weight, const TensorView& scales,
                                 const auto& value_of) {
    const std::int64_t count = weight.shape[1];
    const Tensor products = poisoned(DType::kBFloat16, {1, count});
    const Tensor plain = poisoned(DType::kFloat32, {count, 32});
    const Tensor ones = upload_floats(Floats(32, 1), {1, 32}, DType::kBFloat16);
    detail::linear(ones, {weight, std::nullopt, scales}, {}, products, stream());
    detail::dequantize(weight, scales, plain, stream());
    const Floats sums = download_floats(products);
    const Floats weights = download_floats(plain);
    for (int code = 0; code < count; ++code) {
      const auto wanted = testing::NanSensitiveFloatNear(static_cast<float>(value_of(code)), 0);
      EXPECT_THAT(sums[code], wanted) << code;
      EXPECT_THAT(weights[code * 32 + code % 32], wanted) << code;
    }
  };
  const auto nibbles = [](int count, int zero, const auto& code_of) {
    std::vector<std::uint8_t> bytes(count * 16L, static_cast<std::uint8_t>(zero * 17));
    for (int row = 0; row < count; ++row) {
      bytes[row * 16 + row % 32 / 2] ^=
          static_cast<std::uint8_t>((code_of(row) ^ zero) << (row % 2 * 4));
    }
    return bytes;
  };
  const Tensor one = upload(Floats{1}, {1, 1, 1});
  std::vector<std::uint8_t> bytes(256L * 32);
  for (int code = 0; code < 256; ++code)
    bytes[code * 32 + code % 32] = static_cast<std::uint8_t>(code);
  expect_values(upload(bytes, {1, 256, 32}, DType::kFloat8E4M3), one, reference::e4m3);

  const auto each_at_each_place = [](int row) { return row / 8; };
  expect_values(upload(nibbles(128, 0, each_at_each_place), {1, 128, 16}), one,
                [](int row) { return reference::e2m1(row / 8); });
  expect_values(upload(nibbles(128, 8, each_at_each_place), {1, 128, 4}, DType::kInt32), one,
                [](int row) { return row / 8 - 8; });

  std::vector<std::uint8_t> powers(256);
  std::iota(powers.begin(), powers.end(), 0);
  expect_values(upload(nibbles(256, 0, [](int) { return 2; }), {1, 256, 16}),
                upload(powers, {1, 256, 1}), reference::e8m0);
}

TEST_P(Experts, TakesTwoLaunchesAndReadsIdsAndTheLiveCountOnReplay) {
  ExpertsProblem problem = make();
  problem.padding = {.num_valid = 3, .on_device = true};
  const ExpertsCall call(*this, problem);
  const auto replay = record([&] { call.launch(); });
  problem.ids = {2, 1, 0, 0, 1, 2};
  problem.padding.num_valid = 2;
  overwrite(call.ids, problem.ids);
  overwrite(std::get<TensorView>(call.options.padding.num_valid), std::vector{2});
  synchronize();
  const auto before = kernels_launched();
  replay();
  synchronize();
  if (before && device().is_cuda()) {
    EXPECT_EQ(kernels_launched(), *before + 2);
  }
  EXPECT_EQ(bits_of(call.read()), bits_of(on_the_cpu(problem)));
}

TEST_P(Experts, TakesNoRows) {
  EXPECT_TRUE(result_of<ExpertsCall>(*this, make({.rows = 0})).empty());
}

TEST_P(Experts, Refusals) {
  using Call = ExpertsCall;
  expect_refusals<Call>(
      *this, "experts", make({.hidden = 64}, Weights::kInt4),
      {{[](Call& c) { c.x.dtype = DType::kInt32; }, {"x has dtype int32"}},
       {[](Call& c) { c.ids.shape[1] = 65; }, {"k, the width of ids, is 65"}},
       {[](Call& c) { c.x.shape[0] = c.ids.shape[0] = 1 << 20; }, {"T * k", "0 to 1048576"}},
       {[](Call& c) { c.weights.shape[1] = 1; }, {"weights has shape [3, 1]"}},
       {[](Call& c) { move_elsewhere(c.projections.down.weight); }, {"down.weight is on"}},
       {[](Call& c) { c.projections.up.weight.dtype = DType::kFloat16; }, {"up.weight has dtype"}},
       {[](Call& c) { c.projections.up.weight.shape[2] = 4; }, {"32 weights a row", "H=64"}},
       {[](Call& c) { c.projections.up.weight.shape[0] = 0; }, {"1 to 4096 experts"}},
       {[](Call& c) { c.projections.down.weight.shape[0] = 2; }, {"down.weight", "E=3"}},
       {[](Call& c) { c.projections.down.weight.strides[2] = 2; }, {"contiguous rows"}},
       {[](Call& c) { c.projections.gate->weight.dtype = DType::kUInt8; }, {"that of up.weight"}},
       {[](Call& c) { c.projections.down.scales.reset(); }, {"down.scales is missing"}},
       {[](Call& c) { c.projections.up.scales->shape[2] = 4; }, {"a multiple of 32 wide"}},
       {[](Call& c) { c.projections.up.scales->shape[1] = 5; }, {"equal blocks"}},
       {[](Call& c) { c.projections.up.bias = c.weights; }, {"up.bias has shape [3, 2]"}},
       {[](Call& c) { c.options.gate_limit = kNaN; }, {"gate_limit is nan"}},
       {[](Call& c) { c.options.alpha = kInf; }, {"alpha is inf"}},
       {[](Call& c) { c.options = {.activation = Activation::kRelu2, .alpha = 2}; }, {"unless"}},
       {[](Call& c) { c.projections.gate.reset(), c.options.up_offset = 1; }, {"only with a gate"}},
       {[](Call& c) { c.out.output.strides[0] = 0; }, {"out.output", "overlap"}},
       {[](Call& c) { c.workspace.shape[0] = 5; }, {"workspace has shape [5, 32]"}}});
}

}  // namespace
}  // namespace moegraph::test
