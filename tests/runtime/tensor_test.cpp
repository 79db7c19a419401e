#include <algorithm>
#include <atomic>

#include "support/backend_test.h"

namespace moegraph::test {
namespace {

using testing::ElementsAre;

TEST(TensorView, IsContiguousWhateverTheStridesOfUnitAxes) {
  const Tensor tensor = allocate(Device::cpu(), DType::kInt32, {2, 1, 3});
  EXPECT_EQ(tensor.strides, (Dims{3, 3, 1}));
  EXPECT_TRUE(restrided(tensor, {2, 1, 3}, {3, 99, 1}).is_contiguous());
  EXPECT_TRUE(restrided(tensor, {0, 3}, {7, 2}).is_contiguous());
  EXPECT_FALSE(restrided(tensor, {3, 2}, {1, 3}).is_contiguous());
}

TEST(TensorView, RefusesRowsOrDimensionsThatItCannotHave) {
  const Tensor tensor = allocate(Device::cpu(), DType::kInt32, {2, 3});
  EXPECT_EQ(tensor.first_rows(1).shape, (Dims{1, 3}));
  EXPECT_THAT([&] { tensor.first_rows(3); }, refused_with("3 rows", "[2, 3]"));
  EXPECT_THAT([] { return (Dims{1, 1, 1, 1, 1, 1, 1, 1, 1}); }, refused_with("limit of 8"));
}

TEST(DTypes, AreFoundByName) {
  for (int code = 0; code <= static_cast<int>(DType::kComplex128); ++code) {
    EXPECT_EQ(dtype_named(name_of(static_cast<DType>(code))), static_cast<DType>(code));
  }
  EXPECT_EQ(dtype_named("float8_e4m3fn"), DType::kFloat8E4M3);
  EXPECT_EQ(dtype_named("float"), std::nullopt);
}

TEST(OpenMpThreads, VisitEveryItemOnce) {
  for (const int size : {0, 1, 7, 100}) {
    for (const int grain : {0, 3, 1000}) {
      std::vector<std::atomic<int>> visits(size);
      OpenMpThreads(4).parallel_for(size, grain, [&](std::int64_t begin, std::int64_t end) {
        for (std::int64_t item = begin; item < end; ++item) ++visits[item];
      });
      EXPECT_EQ(std::ranges::count(visits, 1, [](auto& count) { return count.load(); }), size);
    }
  }
}

class Memory : public BackendTest {};
MOEGRAPH_TEST_ON_ALL_BACKENDS(Memory);

TEST_P(Memory, LetsGoOfTheHostBufferOnUpload) {
  std::vector values{1, 2, 3, 4, 5, 6};
  const Tensor tensor = upload(values, {2, 3});
  std::ranges::fill(values, 0);
  EXPECT_THAT(download<int>(tensor), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_THAT(download<int>(restrided(tensor, {2, 2}, {1, 3}, 1)), ElementsAre(2, 5, 3, 6));
}

TEST_P(Memory, RefusesACopyThatDoesNotFit) {
  const Tensor tensor = poisoned(DType::kInt32, {4});
  EXPECT_THAT([&] { overwrite(tensor, std::vector{1}); }, refused_with("4 bytes", "16"));
  EXPECT_THAT([&] { overwrite(restrided(tensor, {2}, {2}), std::vector{1, 2}); },
              refused_with("contiguous"));
  EXPECT_THAT([&] { allocate(device(), DType::kInt32, {2, -1}); }, refused_with("[2, -1]"));
}

}  // namespace
}  // namespace moegraph::test
