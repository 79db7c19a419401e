// The other tests run the fastest SIMD target on three threads. These tie every other target and
// thread count to those bits.

#include <gtest/gtest.h>

#include "moegraph/dispatch.h"
#include "ops/routing_calls.h"
#include "ops/sampling_calls.h"
#include "simd/row_kernels.h"

namespace moegraph::test {
namespace {

class CpuVariants : public testing::Test {
 protected:
  void TearDown() override { detail::use_row_kernels(*usual_); }

  template <class Run, class Compare>
  void expect_invariant(Run run, Compare compare) {
    detail::use_row_kernels(*usual_);
    Rig usual;
    const auto expected = run(usual);
    for (const detail::RowKernels* kernels : detail::supported_row_kernels()) {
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

 private:
  const detail::RowKernels* usual_ = &detail::row_kernels();
};

constexpr auto kSameFields = [](const auto& a, const auto& b) { expect_same(a, b); };
constexpr auto kSameBits = [](const Floats& a, const Floats& b) {
  EXPECT_EQ(bits_of(a), bits_of(b));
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
}

TEST_F(CpuVariants, Align) {
  for (const int experts : {8, 4096}) {
    expect_invariant<AlignCall>(AlignProblem::random(random, 12000, experts, 8), kSameFields);
  }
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
    expect_invariant<SampleCall>(problem, [](const Sampled& a, const Sampled& b) {
      EXPECT_EQ(a.tokens, b.tokens);
      EXPECT_EQ(a.status, b.status);
    });
  }
}

}  // namespace
}  // namespace moegraph::test
