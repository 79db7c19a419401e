#include "moegraph/detail/extent.h"

namespace moegraph::detail {
namespace {

Extent first_row_of(TensorView view) {
  view.shape[0] = 1;
  return extent_of(view);
}

bool are_other_columns(const TensorView& first, const TensorView& second) {
  if (first.rank() == 0 || second.rank() == 0) return false;
  const std::int64_t pitch = first.strides[0] * size_of(first.dtype);
  if (pitch <= 0 || pitch != second.strides[0] * size_of(second.dtype)) return false;
  const Extent left = first_row_of(first), right = first_row_of(second);
  const std::int64_t gap = ((right.low - left.low) % pitch + pitch) % pitch;
  return left.high - left.low <= gap && right.high - right.low <= pitch - gap;
}

}  // namespace

Extent extent_of(const TensorView& view) {
  if (view.numel() == 0) return {};
  const int element = size_of(view.dtype);
  const auto first = reinterpret_cast<std::intptr_t>(view.data);
  Extent extent{first, first + element};
  for (int axis = 0; axis < view.rank(); ++axis) {
    const std::int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * element;
    (reach < 0 ? extent.low : extent.high) += reach;
  }
  return extent;
}

bool may_overlap(const TensorView& first, const TensorView& second) {
  return extent_of(first).meets(extent_of(second)) && !are_other_columns(first, second);
}

}  // namespace moegraph::detail
