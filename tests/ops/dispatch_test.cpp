#include "moegraph/dispatch.h"

#include "ops/routing_calls.h"
#include "support/backend_test.h"

namespace moegraph::test {
namespace {

constexpr std::int64_t kRows = 13;
constexpr std::int64_t kPicks = 3;

class Dispatch : public BackendTest {
 protected:
  Dispatch() {
    AlignProblem problem = AlignProblem::random(random, kRows, 6, kPicks);
    problem.settings = {.experts = 6, .k = kPicks, .block_size = 4};
    aligned = reference::align(problem.ids, problem.settings, RowPadding{kRows - 2}.mask(kRows));
  }

  std::int64_t length() const { return std::ssize(aligned.sorted_ids); }

  Alignment staged(Stage& stage) const {
    return {.sorted_ids = stage.ints(aligned.sorted_ids, {length()}),
            .slots = stage.ints(aligned.slots, {std::ssize(aligned.slots) / kPicks, kPicks})};
  }

  void check_dispatch(std::int64_t hidden, DType dtype, Layout layout) {
    const std::int64_t rows = std::ssize(aligned.slots) / kPicks;
    const Floats x = rounded_to(dtype, random.normals(rows * hidden));
    Stage stage(*this, layout);
    const TensorView out = stage.output(dtype, {length(), hidden});
    dispatch(stage.floats(x, {rows, hidden}, dtype), staged(stage), out, stream());
    EXPECT_EQ(bits_of(stage.read_floats(out)),
              bits_of(reference::dispatch(x, hidden, aligned.sorted_ids, kPicks)));
    stage.expect_gaps_untouched();
  }

  // Whatever combine has no business reading is NaN.
  void check_combine(std::int64_t hidden, DType dtype, Layout layout) {
    const std::int64_t rows = std::ssize(aligned.slots) / kPicks;
    Floats y(length() * hidden, kNaN);
    Floats weights;
    for (const std::int64_t slot : aligned.slots) {
      const bool live = slot >= 0 && slot < length();
      weights.push_back(live ? random.normal() : kNaN);
      if (live) std::ranges::copy(random.normals(hidden), y.begin() + slot * hidden);
    }
    y = rounded_to(dtype, y);
    Stage stage(*this, layout);
    const TensorView out = stage.output(dtype, {rows, hidden});
    combine(stage.floats(y, {length(), hidden}, dtype), staged(stage),
            stage.floats(weights, {rows, kPicks}), out, stream());
    const Floats sums = reference::combine(y, hidden, aligned.slots, weights, kPicks);
    EXPECT_EQ(bits_of(stage.read_floats(out)), bits_of(rounded_to(dtype, sums)));
    stage.expect_gaps_untouched();
  }

  Random random{4};
  reference::Aligned aligned;
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Dispatch);

TEST_P(Dispatch, GathersAndCombinesEveryDtypeInEveryLayout) {
  for (const int hidden : {1, 7, 64, 100, 2056}) {
    for (const DType dtype : kFloatTypes) {
      for (const Layout layout : kLayouts) {
        SCOPED_TRACE(testing::Message() << hidden << " of " << name_of(dtype) << ", layout "
                                        << static_cast<int>(layout));
        check_dispatch(hidden, dtype, layout);
        check_combine(hidden, dtype, layout);
      }
    }
  }
}

TEST_P(Dispatch, GathersElementsOfAnyWidth) {
  for (const DType dtype : {DType::kUInt8, DType::kInt64}) {
    for (const Layout layout : kLayouts) {
      const auto values = random.integers(kRows * 16, 1, 255);
      const Floats expected =
          reference::dispatch({values.begin(), values.end()}, 16, aligned.sorted_ids, kPicks);
      Stage stage(*this, layout);
      const TensorView out = stage.output(dtype, {length(), 16});
      dispatch(stage.ints({values.begin(), values.end()}, {kRows, 16}, dtype), staged(stage), out,
               stream());
      EXPECT_EQ(stage.read_ints(out), Ints(expected.begin(), expected.end()));
    }
  }
}

TEST_P(Dispatch, WildIndicesCountAsFillerOrDropped) {
  const Ints wild{-1, -7, length(), INT32_MAX, INT32_MIN};
  std::ranges::copy(wild, aligned.sorted_ids.begin());
  std::ranges::copy(wild, aligned.slots.begin());
  check_dispatch(8, DType::kFloat32, Layout::kContiguous);
  check_combine(8, DType::kFloat32, Layout::kContiguous);
}

TEST_P(Dispatch, CombineGivesOneFormOfNaN) {
  const auto combined = [](Rig& rig) {
    Stage stage(rig, Layout::kContiguous);
    const TensorView out = stage.output(DType::kFloat32, {1, 3});
    combine(stage.floats({kInf, -kNaN, 1, -kInf, 1, 2}, {2, 3}),
            {.sorted_ids = stage.ints({0, 1}, {2}), .slots = stage.ints({0, 1}, {1, 2})},
            stage.floats({1, 1}, {1, 2}), out, rig.stream());
    return stage.read_floats(out);
  };
  const Floats sums = combined(*this);
  EXPECT_THAT(sums, testing::ElementsAre(testing::IsNan(), testing::IsNan(), 3));
  Rig cpu;
  EXPECT_EQ(bits_of(sums), bits_of(combined(cpu)));
}

TEST_P(Dispatch, TakesNoRows) {
  for (const int spare_blocks : {0, 2}) {
    aligned = reference::align({}, {.k = kPicks, .spare_blocks = spare_blocks}, {});
    check_dispatch(8, DType::kFloat16, Layout::kContiguous);
    check_combine(8, DType::kFloat16, Layout::kContiguous);
  }
}

}  // namespace
}  // namespace moegraph::test
