#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "reference/reference.h"
#include "support/random.h"
#include "support/rig.h"

namespace moegraph::test {

using reference::Floats;
using reference::Ints;

inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
inline constexpr std::array kFloatTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr std::array kIndexTypes{DType::kInt32, DType::kUInt32, DType::kInt64};

enum class Layout : std::uint8_t {
  kContiguous,
  kMisaligned,  // starts one element in, with a gap after each row
  kColumnMajor  // with a gap after each element
};
inline constexpr std::array kLayouts{Layout::kContiguous, Layout::kMisaligned,
                                     Layout::kColumnMajor};

struct RowPadding {
  std::optional<std::int64_t> num_valid;
  bool on_device = false;  // whether num_valid is passed as a tensor
  Ints is_padding;         // empty: none

  static RowPadding random(Random& random, std::int64_t rows);
  std::vector<bool> mask(std::int64_t rows) const;
};

// Owns the tensors of one call, all in one layout. The gaps in an input hold NaN or -1, which show
// in the result if they are read; an output and its gaps start as poison.
class Stage {
 public:
  Stage(Rig& rig, Layout layout) : rig_(&rig), layout_(layout) {}

  TensorView floats(const Floats& values, const Dims& shape, DType dtype = DType::kFloat32);
  TensorView ints(const Ints& values, const Dims& shape, DType dtype = DType::kInt32);
  TensorView output(DType dtype, const Dims& shape);
  Padding padding(const RowPadding& rows);

  Stream stream() const { return rig_->stream(); }
  Floats read_floats(const TensorView& view) const { return rig_->download_floats(view); }
  Ints read_ints(const TensorView& view) const;

  void expect_gaps_untouched() const;
  void expect_outputs_untouched() const;

 private:
  struct Placed {
    Tensor memory;
    TensorView view;
    Ints addresses;  // of each element of the view, within the memory
  };

  Placed place(DType dtype, const Dims& shape) const;
  TensorView input(const std::vector<std::byte>& elements, DType dtype, const Dims& shape);

  Rig* rig_;
  Layout layout_;
  std::vector<Tensor> inputs_;
  std::vector<Placed> outputs_;
};

Ints read_ints(Rig& rig, const TensorView& view);

// For comparing floats exactly: tells -0 from 0, and finds a NaN equal to itself.
std::vector<std::uint32_t> bits_of(const Floats& values);

// Rows of every kind in turn: smooth, full of ties, masked, strewn with NaN and infinities, empty.
Floats hostile_logits(Random& random, std::int64_t rows, std::int64_t columns);

template <class Call, class Problem>
auto result_of(Rig& rig, const Problem& problem) {
  const Call call(rig, problem);
  call.launch();
  return call.read();
}

template <class Range>
auto pick(Random& random, const Range& choices) {
  return choices[random.integer(0, static_cast<int>(std::size(choices)) - 1)];
}

template <class T>
std::vector<T> row_of(const std::vector<T>& matrix, std::int64_t row, std::int64_t columns) {
  return {matrix.begin() + row * columns, matrix.begin() + (row + 1) * columns};
}

template <class T>
std::vector<T> tiled(const std::vector<T>& values, std::int64_t times) {
  std::vector<T> result;
  for (std::int64_t i = 0; i < times; ++i)
    result.insert(result.end(), values.begin(), values.end());
  return result;
}

}  // namespace moegraph::test
