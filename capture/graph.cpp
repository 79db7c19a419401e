#include "graph.h"

#include <algorithm>
#include <utility>

#include "moegraph/detail/extent.h"
#include "staging/pad.h"
#include "staging/stager.h"

namespace moegraph::detail {

Dims padded_shape(const Value& value, std::int64_t rows) {
  Dims shape = value.tensor.shape;
  if (value.has_rows()) shape[0] = rows;
  return shape;
}

Graph::Graph(Backend& backend, std::span<const Value> given, std::int64_t bucket, bool is_static,
             Buffers buffers)
    : rows(bucket),
      capacity(buffers.larger_graph != nullptr ? buffers.larger_graph->capacity
                                               : std::max(bucket, buffers.capacity)),
      has_static_arguments(is_static),
      written(given.size()),
      live_rows(backend.allocate(DType::kInt32, {1})) {
  arguments.reserve(given.size());
  for (const Value& value : given) {
    if (!is_static) {
      arguments.push_back(value.tensor);
      continue;
    }
    if (buffers.larger_graph != nullptr) {
      arguments.push_back(buffers.larger_graph->arguments[arguments.size()]);
    } else {
      const Dims shape = padded_shape(value, capacity);
      arguments.push_back(backend.allocate(value.tensor.dtype, shape));
      bytes += shape.product() * size_of(value.tensor.dtype);
    }
    arguments.back().shape = padded_shape(value, rows);
  }
}

bool Graph::loses_writes(std::span<const Value> given, const Companion* companion) const {
  for (std::size_t i = 0; has_static_arguments && i < given.size(); ++i) {
    if (companion != nullptr && companion->conflicts_with(given[i].tensor, written[i])) return true;
    for (std::size_t j = 0; written[i] && j < given.size(); ++j) {
      if (i != j && may_overlap(given[i].tensor, given[j].tensor)) return true;
    }
  }
  return false;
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
