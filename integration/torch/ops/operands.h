#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "moegraph/detail/extent.h"

namespace moegraph::python {

enum class Use : std::uint8_t { kRead, kWritten };

// A tensor that the caller brought to a call.
struct Operand {
  std::string_view name;
  TensorView view;
  Use use;
  detail::Extent extent = detail::extent_of(view);
};

// Throws std::invalid_argument if a written one shares a byte with any other. Views that
// interleave, such as columns of one buffer, share none.
void check_apart(std::string_view operation, std::span<const Operand> operands);

}  // namespace moegraph::python
