#include <algorithm>
#include <limits>

#include "capture/capture_test.h"
#include "support/random.h"

namespace moegraph::test {
namespace {

using Bytes = std::vector<std::uint8_t>;
using testing::ElementsAre;

class Staging : public CaptureTest {
 protected:
  // The bytes of a padded element, as little-endian words.
  template <class Word>
  std::vector<Word> padding(DType dtype, PadValue pad) {
    const Results results = run(reveal_step, {{poisoned(dtype, {1}), false, pad}});
    return download<Word>(restrided(results.tensors[0], {1}, {1}, 1));
  }

  Tensor random_tensor(DType dtype, std::int64_t size) {
    Bytes bytes(size * size_of(dtype));
    for (std::uint8_t& byte : bytes) byte = random.integer(1, 255);
    return upload(bytes, {size}, dtype);
  }

  // Up to four dimensions in any order, with gaps between them and at any offset.
  Tensor random_view(const Tensor& base) {
    Dims shape{random.integer(1, 8)};
    for (int more = random.integer(0, 3); more > 0; --more) shape.push_back(random.integer(1, 4));
    std::vector<int> order;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      order.insert(order.begin() + (random.chance(0.7) ? 0 : random.integer(0, axis)), axis);
    }
    Dims strides = shape;
    std::int64_t stride = 1;
    for (const int axis : order) {
      strides[axis] = stride += random.chance(0.25) ? 1 : 0;
      stride *= shape[axis];
    }
    return restrided(base, shape, strides, random.chance(0.5) ? 0 : random.integer(1, 7));
  }

  Random random{1};
};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Staging);

TEST_P(Staging, ResetsPaddedRowsOnEveryCall) {
  const Tensor one = upload(Ints{1});
  const Step scribble = [&](Frame& frame) {
    const Tensor& x = frame.arguments()[0];
    add_into(frame, x, x, one);
    return reveal_step(frame);
  };
  EXPECT_THAT(call(scribble, {1, 2, 3, 4}), ElementsAre(2, 3, 4, 5));
  EXPECT_THAT(call(scribble, {5, 6, 7}), ElementsAre(6, 7, 8, 1));
  EXPECT_THAT(call(scribble, {5, 6, 7}), ElementsAre(6, 7, 8, 1));
  EXPECT_THAT(first(run(scribble, {{upload(Ints{5, 6, 7}), false, 99}})),
              ElementsAre(6, 7, 8, 100));
}

TEST_P(Staging, EncodesThePadValueForEachDType) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  EXPECT_THAT(padding<std::uint8_t>(DType::kBool, 1), ElementsAre(1));
  EXPECT_THAT(padding<std::int8_t>(DType::kInt8, -128), ElementsAre(-128));
  EXPECT_THAT(padding<std::uint16_t>(DType::kUInt16, 65535.0), ElementsAre(65535));
  EXPECT_THAT(padding<std::int64_t>(DType::kInt64, (1LL << 53) + 1), ElementsAre((1LL << 53) + 1));
  EXPECT_THAT(padding<std::uint8_t>(DType::kFloat8E4M3, 448), ElementsAre(0x7E));
  EXPECT_THAT(padding<std::uint8_t>(DType::kFloat8E5M2, -kInfinity), ElementsAre(0xFC));
  EXPECT_THAT(padding<std::uint16_t>(DType::kFloat16, 0x1p-24), ElementsAre(1));
  EXPECT_THAT(padding<std::uint16_t>(DType::kBFloat16, -1.5), ElementsAre(0xBFC0));
  EXPECT_THAT(padding<float>(DType::kFloat32, 0.1), ElementsAre(0.1F));
  EXPECT_THAT(padding<double>(DType::kFloat64, 0.1), ElementsAre(0.1));
  EXPECT_THAT(padding<float>(DType::kComplex64, 3), ElementsAre(3, 0));
  EXPECT_THAT(padding<double>(DType::kComplex128, 3), ElementsAre(3, 0));
}

TEST_P(Staging, RefusesAPadValueThatTheDTypeCannotHold) {
  for (const auto& bad : std::vector<std::pair<DType, PadValue>>{{DType::kBool, 2},
                                                                 {DType::kUInt8, -1},
                                                                 {DType::kInt8, 128},
                                                                 {DType::kInt32, 0.5},
                                                                 {DType::kInt64, 0x1p63},
                                                                 {DType::kFloat16, 65520},
                                                                 {DType::kFloat32, 1e39}}) {
    EXPECT_THAT([&] { padding<std::uint8_t>(bad.first, bad.second); },
                refused_with("pad value of argument 0", std::string(name_of(bad.first))));
  }
}

TEST_P(Staging, CopiesInViewsOfAnyLayoutAndWidth) {
  for (const DType dtype :
       {DType::kUInt8, DType::kFloat16, DType::kInt32, DType::kInt64, DType::kComplex128}) {
    const Tensor base = random_tensor(dtype, 2048);
    for (int trial = 0; trial < 40; ++trial) {
      Tensor view = random_view(base);
      if (trial % 10 == 0) view.strides[random.integer(0, view.rank() - 1)] = 0;
      Bytes expected = download<std::uint8_t>(view);
      expected.resize(expected.size() / view.shape[0] * 8);
      const Results results = run(reveal_step, {{view}}, {.bucket = 8});
      ASSERT_EQ(download<std::uint8_t>(results.tensors[0]), expected)
          << name_of(dtype) << to_string(view.shape) << to_string(view.strides);
    }
    manager->reset();
  }
}

TEST_P(Staging, CopiesWritesBackToTheViewAndNowhereElse) {
  const Tensor one = upload(Ints{1});
  const Step increment = [&](Frame& frame) {
    add_into(frame, frame.arguments()[0], frame.arguments()[0], one);
    frame.mark_written(0);
    return Outputs{};
  };
  for (int trial = 0; trial < 40; ++trial) {
    const Tensor base = upload(Ints(2048));
    const Tensor view = random_view(base);
    run(increment, {{view}});
    run(increment, {{view}});
    ASSERT_EQ(download<int>(view), Ints(view.numel(), 2));
    ASSERT_EQ(std::ranges::count(download<int>(base), 0), base.numel() - view.numel());
  }
}

TEST_P(Staging, CopiesMoreThanOneGridOrTaskHolds) {
  constexpr std::int64_t kWidth = 200'001;  // odd, so that it moves byte by byte
  const Tensor x = restrided(random_tensor(DType::kUInt8, 3 * kWidth), {3, kWidth}, {kWidth, 1});
  Bytes expected = download<std::uint8_t>(x);
  expected.resize(4 * kWidth, 7);
  EXPECT_EQ(download<std::uint8_t>(run(reveal_step, {{x, false, 7}}).tensors[0]), expected);
}

TEST_P(Staging, PassesWholeScalarAndEmptyTensorsAsTheyAre) {
  for (const int i : {0, 10}) {
    const Results results = run(reveal_step, {{upload(Ints{i + 1})},
                                              whole(upload(Ints{2, 3, i})),
                                              {upload(Ints{i + 5}, {})},
                                              {upload(Ints{}, {1, 0})}});
    EXPECT_THAT(download<int>(results.tensors[0]), ElementsAre(i + 1, 0));
    EXPECT_THAT(download<int>(results.tensors[1]), ElementsAre(2, 3, i));
    EXPECT_THAT(download<int>(results.tensors[2]), ElementsAre(i + 5));
    EXPECT_EQ(results.tensors[3].shape, (Dims{2, 0}));
  }
}

TEST_P(Staging, TakesAnyNumberOfArguments) {
  Values arguments;
  for (int i = 0; i < 40; ++i) arguments.push_back({upload(Ints{i}), false, -i});
  const Results results = run(reveal_step, arguments);
  for (int i = 0; i < 40; ++i) EXPECT_THAT(download<int>(results.tensors[i]), ElementsAre(i, -i));
}

TEST_P(Staging, IsOneLaunchForSixteenArgumentsAndTheLiveCount) {
  const Values arguments(16, Value{upload(Ints{1, 2, 3})});
  run(double_step, arguments);
  synchronize();
  const auto before = kernels_launched();
  EXPECT_THAT(first(run(double_step, arguments, {.borrow = true})), ElementsAre(2, 4, 6));
  if (before) {
    EXPECT_EQ(kernels_launched(), *before + 2);  // the other is the step's
  }
}

}  // namespace
}  // namespace moegraph::test
