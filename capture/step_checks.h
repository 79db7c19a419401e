#pragma once

// What a step and its breaks may return. Each check throws CaptureError.

#include <cstddef>
#include <cstdint>
#include <span>

#include "moegraph/frame.h"

namespace moegraph::detail {

void check_step_results(std::span<const Value> results, Device device, std::int64_t rows);
void check_break_results(std::span<const Value> results, std::size_t break_index, Device device,
                         std::int64_t rows, std::int64_t live);

// `later` must agree with `first` in all but the number of rows.
void check_same_layout(std::string_view producer, std::span<const Value> first,
                       std::span<const Value> later);

}  // namespace moegraph::detail
