#pragma once

#include <string_view>

#include "moegraph/frame.h"
#include "staging/transfer.h"

namespace moegraph::detail {

// A word full of `value` as elements of `dtype`. Throws std::invalid_argument, naming `owner`, if
// the dtype cannot represent it.
Word encode_pad(std::string_view owner, const PadValue& value, DType dtype);

// The fill for the padded rows of `value`; one without rows has none.
inline Word encode_pad(std::string_view owner, const Value& value) {
  return value.has_rows() ? encode_pad(owner, value.pad, value.tensor.dtype) : Word{};
}

}  // namespace moegraph::detail
