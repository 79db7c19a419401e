#pragma once

#include <cstdint>

#include "moegraph/detail/strided.h"

namespace moegraph::detail {

// A checked Padding.
struct RowMask {
  std::int64_t host_count = 0;
  const std::int32_t* device_count = nullptr;
  Strided<const std::uint8_t> flags;

  MOEGRAPH_HD bool padded(std::int64_t row) const {
    if (row >= (device_count != nullptr ? *device_count : host_count)) return true;
    return flags.data != nullptr && flags(row) != 0;
  }
};

}  // namespace moegraph::detail
