#include "moegraph/detail/checker.h"

#include <array>

#include "support/backend_test.h"

namespace moegraph::test {
namespace {

class Checks : public testing::Test {
 protected:
  auto as_input() const {
    return [this] { check.input("x", tensor, kFloats, {{"T"}, {"E", 4}}); };
  }
  auto as_output() const {
    return [this] { check.output("x", tensor, {}, {{"T", 3, true}, {"E"}}); };
  }

  static constexpr std::array kFloats{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
  detail::Checker check{"op", Device::cpu()};
  Tensor tensor = allocate(Device::cpu(), DType::kFloat32, {3, 4});
};

TEST_F(Checks, NameTheOperationArgumentValueAndRange) {
  check.in_range("k", 1, 1, 64);
  check.in_range("k", 64, 1, 64);
  EXPECT_THAT([&] { check.in_range("k", 65, 1, 64); },
              refused_with("moegraph.op: k is 65; expected 1 to 64"));
  EXPECT_THAT([&] { check.in_range("k", 0, 1, 64); }, refused_with("k is 0"));
}

TEST_F(Checks, RefuseAWrongDType) {
  EXPECT_NO_THROW(as_input()());
  tensor.dtype = DType::kInt32;
  EXPECT_THAT(as_input(), refused_with("x has dtype int32", "float32, float16 or bfloat16"));
  EXPECT_NO_THROW(as_output()());
}

TEST_F(Checks, RefuseAWrongShape) {
  tensor.shape = {2, 5};
  EXPECT_THAT(as_input(), refused_with("[2, 5]", "[T, E=4]"));
  EXPECT_THAT(as_output(), refused_with("[2, 5]", "[T>=3, E]"));
  tensor.shape = {4};
  EXPECT_THAT(as_input(), refused_with("[4]"));
  tensor.shape = {-1, 4};
  EXPECT_THAT(as_input(), refused_with("negative"));
}

TEST_F(Checks, RefuseAnotherDevice) {
  tensor.device = Device::cuda(1);
  EXPECT_THAT(as_input(), refused_with("x is on cuda:1; expected cpu"));
}

TEST_F(Checks, RefuseABadAddressUnlessTheTensorIsEmpty) {
  tensor.data = static_cast<char*>(tensor.data) + 2;
  EXPECT_THAT(as_input(), refused_with("aligned for float32"));
  tensor.data = nullptr;
  EXPECT_THAT(as_input(), refused_with("address 0x0"));
  tensor.shape = {0, 4};
  EXPECT_NO_THROW(as_input()());
}

TEST_F(Checks, RefuseOverlapInOutputsOnly) {
  for (const Dims& strides : {Dims{0, 1}, Dims{4, 0}, Dims{3, 1}, Dims{1, 2}, Dims{1, 1}}) {
    tensor.strides = strides;
    EXPECT_NO_THROW(as_input()());
    EXPECT_THAT(as_output(), refused_with("overlap", to_string(strides)));
  }
  for (const Dims& strides : {Dims{4, 1}, Dims{9, 2}, Dims{1, 3}, Dims{-4, 1}}) {
    tensor.strides = strides;
    EXPECT_NO_THROW(as_output()()) << to_string(strides);
  }
}

}  // namespace
}  // namespace moegraph::test
