// Sizes that take too much time or memory for CI.

#include "moegraph/dispatch.h"
#include "ops/verify.h"
#include "support/backend_test.h"

namespace moegraph::test {
namespace {

constexpr std::int64_t kManyRows = 655360;

std::vector<TestBackend> cpu_and_one_gpu() { return {{"cpu", Device::cpu()}, backends().front()}; }

class Large : public BackendTest {
 protected:
  Random random{10};
};
MOEGRAPH_TEST_ON(Large, cpu_and_one_gpu());

TEST_P(Large, GateAlignAndRouteTake655360Rows) {
  GateProblem gating = GateProblem::random(random, kManyRows, 16, 4);
  gating.padding.num_valid = kManyRows - 3;
  verify(*this, gating);
  const AlignProblem aligning = alignment_for(random, gating);
  verify(*this, aligning);
  verify_route(*this, gating, aligning);
}

// The emulator needs minutes for 655,360 of the sampler's blocks.
TEST_P(Large, SampleTakesManyRows) {
  verify(*this, SampleProblem::random(random, emulated() ? 10240 : kManyRows, 5));
}

// Holds matrices side by side, in 4 GiB. The stride fits 32 bits, and the last row's offset does
// not.
class FarRows {
 public:
  static constexpr std::int64_t kRows = 5;
  static constexpr std::int64_t kStride = (std::int64_t{1} << 29) + 64;
  static constexpr DType kDType = DType::kBFloat16;

  explicit FarRows(Rig& rig)
      : rig_(&rig), memory_(allocate(rig.device(), kDType, {(kRows - 1) * kStride + (1 << 20)})) {}

  // A copy of a contiguous matrix.
  Tensor spread(const TensorView& matrix) {
    const std::int64_t columns = matrix.shape[1];
    const auto elements = rig_->download<std::uint16_t>(matrix);
    const Tensor far = restrided(memory_, matrix.shape, {kStride, 1}, used_);
    used_ += columns;
    for (int t = 0; t < kRows; ++t) rig_->overwrite(row(far, t), row_of(elements, t, columns));
    return far;
  }

  void expect_equal(const Tensor& far, const TensorView& matrix) const {
    const auto expected = rig_->download<std::uint16_t>(matrix);
    for (int t = 0; t < kRows; ++t) {
      EXPECT_EQ(rig_->download<std::uint16_t>(row(far, t)), row_of(expected, t, matrix.shape[1]));
    }
  }

 private:
  static Tensor row(const Tensor& far, int t) {
    return restrided(far, {far.shape[1]}, {1}, t * kStride);
  }

  Rig* rig_;
  Tensor memory_;
  std::int64_t used_ = 0;
};

// NOLINTBEGIN(cppcoreguidelines-slicing): each view's memory has an owner that outlives it
TEST_P(Large, RowOffsetsPast2To31ChangeNothing) {
  constexpr std::int64_t kRows = FarRows::kRows;
  FarRows far(*this);

  for (const int experts : {64, 1024}) {
    const GateProblem problem{
        {.experts = experts, .k = 4}, random.normals(kRows * experts), FarRows::kDType};
    GateCall gating(*this, problem);
    gating.logits = far.spread(gating.logits);
    const reference::Gated expected = verify(*this, problem);
    gating.launch();
    expect_same(gating.read(), expected);

    GateCall routing(*this, problem);
    routing.logits = gating.logits;
    launch_route(routing, AlignCall(*this, alignment_for(random, problem)));
    expect_same(routing.read(), expected);
  }

  const SampleProblem problem{.columns = 20000,
                              .logits = random.normals(kRows * 20000),
                              .filters = {{.top_p = 0.9F}},
                              .dtype = FarRows::kDType};
  SampleCall sampling(*this, problem);
  sampling.logits = far.spread(sampling.logits);
  sampling.launch();
  EXPECT_EQ(sampling.read().tokens, verify(*this, problem).tokens);

  // `run` writes the same to a far output from a far input as it does with compact ones.
  const auto expect_unchanged = [&](const auto& run) {
    const Tensor in = upload_floats(random.normals(kRows * 1000), {kRows, 1000}, FarRows::kDType);
    const Tensor out = poisoned(FarRows::kDType, in.shape);
    const Tensor far_out = far.spread(out);
    run(in, out);
    run(far.spread(in), far_out);
    far.expect_equal(far_out, out);
  };
  const Tensor reversed = upload(std::vector{4, 3, 2, 1, 0});
  const Tensor weights = upload(random.normals(kRows), {kRows, 1});
  const Alignment alignment{.sorted_ids = reversed,
                            .slots = restrided(reversed, {kRows, 1}, {1, 1})};
  expect_unchanged([&](const Tensor& x, const Tensor& y) { dispatch(x, alignment, y, stream()); });
  expect_unchanged(
      [&](const Tensor& y, const Tensor& x) { combine(y, alignment, weights, x, stream()); });
  expect_unchanged([&](const Tensor& logits, const Tensor& out) {
    filter_logits(logits, {.top_p = 0.5F}, out, stream());
  });
}
// NOLINTEND(cppcoreguidelines-slicing)

}  // namespace
}  // namespace moegraph::test
