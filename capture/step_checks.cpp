#include "step_checks.h"

#include <string>

#include "errors.h"
#include "graph.h"
#include "moegraph/detail/format.h"

namespace moegraph::detail {
namespace {

void check_result(const Name& name, const Value& result, Device device) {
  if (result.tensor.device != device) {
    refuse("{} is on {}; expected {}", name.view(), to_string(result.tensor.device),
           to_string(device));
  }
  capture_checker(device).on_device(name.view(), result.tensor);
}

std::string describe(const Value& value) {
  return formatted("{}{} {}", value.whole ? "whole " : "", name_of(value.tensor.dtype),
                   to_string(value.tensor.shape));
}

}  // namespace

void check_step_results(std::span<const Value> results, Device device, std::int64_t rows) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Name name("result {}", i);
    check_result(name, results[i], device);
    if (results[i].has_rows() && results[i].tensor.shape[0] != rows) {
      refuse("{} has shape {}; expected {} rows, or a tensor marked as whole", name.view(),
             to_string(results[i].tensor.shape), rows);
    }
  }
}

void check_break_results(std::span<const Value> results, std::size_t break_index, Device device,
                         std::int64_t rows, std::int64_t live) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Name name("result {} of break {}", i, break_index);
    check_result(name, results[i], device);
    const Dims& shape = results[i].tensor.shape;
    if (results[i].has_rows() && shape[0] != rows && shape[0] != live) {
      refuse(
          "{} has shape {}; expected the bucket's {} rows, the {} live rows, or a tensor marked "
          "as whole",
          name.view(), to_string(shape), rows, live);
    }
  }
}

void check_same_layout(std::string_view producer, std::span<const Value> first,
                       std::span<const Value> later) {
  if (later.size() != first.size()) {
    refuse("{} returned {} tensors; expected {}, as in the warm-up", producer, later.size(),
           first.size());
  }
  for (std::size_t i = 0; i < first.size(); ++i) {
    if (later[i].tensor.dtype != first[i].tensor.dtype ||
        later[i].has_rows() != first[i].has_rows() ||
        padded_shape(later[i], 0) != padded_shape(first[i], 0)) {
      refuse("result {} of {} is {}; expected {}, as in the warm-up", i, producer,
             describe(later[i]), describe(first[i]));
    }
  }
}

}  // namespace moegraph::detail
