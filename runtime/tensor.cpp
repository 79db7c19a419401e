#include "moegraph/tensor.h"

#include <fmt/ranges.h>

#include <functional>
#include <numeric>
#include <stdexcept>
#include "moegraph/detail/format.h"

namespace moegraph {

Dims::Dims(std::span<const std::int64_t> values) {
  for (const std::int64_t value : values) push_back(value);
}

void Dims::push_back(std::int64_t value) {
  if (rank_ == kMaxRank) {
    throw std::invalid_argument(
        detail::formatted("moegraph: a tensor has more dimensions than the limit of {}", kMaxRank));
  }
  values_[rank_++] = value;
}

std::int64_t Dims::product() const {
  return std::accumulate(begin(), end(), std::int64_t{1}, std::multiplies<>());
}

std::string to_string(const Dims& dims) { return detail::formatted("[{}]", fmt::join(dims, ", ")); }

TensorView TensorView::contiguous(void* data, DType dtype, const Dims& shape, Device device) {
  TensorView view{data, dtype, device, shape, shape};
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return view;
}

bool TensorView::is_contiguous() const {
  const Dims dense = contiguous(data, dtype, shape, device).strides;
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != dense[axis]) return numel() == 0;
  }
  return true;
}

TensorView TensorView::first_rows(std::int64_t rows) const {
  if (rank() == 0 || rows < 0 || rows > shape[0]) {
    throw std::invalid_argument(detail::formatted(
        "moegraph: cannot take {} rows of a tensor of shape {}", rows, to_string(shape)));
  }
  TensorView view = *this;
  view.shape[0] = rows;
  return view;
}

}  // namespace moegraph
