#include "graph.h"

#include <algorithm>
#include <utility>

#include "staging/pad.h"
#include "staging/stager.h"

namespace moegraph::detail {
namespace {

// The first address and the one past the last.
std::pair<std::intptr_t, std::intptr_t> extent(const TensorView& view) {
  const int element = size_of(view.dtype);
  auto low = reinterpret_cast<std::intptr_t>(view.data);
  auto high = low + element;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const std::int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * element;
    (reach < 0 ? low : high) += reach;
  }
  return {low, high};
}

bool may_overlap(const TensorView& first, const TensorView& second) {
  if (first.numel() == 0 || second.numel() == 0) return false;
  const auto [first_low, first_high] = extent(first);
  const auto [second_low, second_high] = extent(second);
  return first_low < second_high && second_low < first_high;
}

}  // namespace

Dims padded_shape(const Value& value, std::int64_t rows) {
  Dims shape = value.tensor.shape;
  if (value.has_rows()) shape[0] = rows;
  return shape;
}

Graph::Graph(Backend& backend, std::span<const Value> given, std::int64_t bucket, bool is_static,
             const Graph* donor)
    : rows(bucket),
      has_static_arguments(is_static),
      written(given.size()),
      live_rows(backend.allocate(DType::kInt32, {1})) {
  arguments.reserve(given.size());
  for (const Value& value : given) {
    const Dims shape = padded_shape(value, rows);
    if (!is_static) {
      arguments.push_back(value.tensor);
    } else if (donor != nullptr) {
      arguments.push_back(donor->arguments[arguments.size()]);
      arguments.back().shape = shape;
    } else {
      arguments.push_back(backend.allocate(value.tensor.dtype, shape));
      bytes += shape.product() * size_of(value.tensor.dtype);
    }
  }
}

void Graph::stage(Backend& backend, std::span<const Value> given, std::int64_t live) const {
  Stager stager(backend.stream());
  stager.set_count(live_rows, live);
  for (std::size_t i = 0; has_static_arguments && i < given.size(); ++i) {
    stager.copy_in(given[i].tensor, arguments[i], encode_pad("an argument", given[i]));
  }
  stager.flush();
}

// The next call's staging overwrites the static arguments while it reads its own, which may be
// this result. And copying back overwrites the caller's, which may be the last borrowed result.
bool Graph::can_lend(const TensorView& result, std::span<const Value> given) const {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (may_overlap(result, arguments[i])) return false;
    if (written[i] && may_overlap(result, given[i].tensor)) return false;
  }
  return !may_overlap(result, live_rows);
}

void Graph::deliver(Backend& backend, const Outputs& produced, std::span<const Value> given,
                    std::int64_t live, bool borrow, Results& results) const {
  Stager stager(backend.stream());
  results.tensors.clear();
  results.companion = produced.companion;
  for (const Value& value : produced.values) {
    Tensor result = value.tensor;
    result.shape = padded_shape(value, live);
    if (borrow && can_lend(result, given)) {
      results.tensors.push_back(std::move(result));
    } else {
      results.tensors.push_back(backend.allocate_transient(result.dtype, result.shape));
      stager.copy_in(result, results.tensors.back());
    }
  }
  stager.flush();

  for (std::size_t i = 0; has_static_arguments && i < given.size(); ++i) {
    if (written[i]) stager.copy_out(arguments[i], given[i].tensor);
  }
  stager.flush();
}

}  // namespace moegraph::detail
