#pragma once

#include <cstdint>

#include "moegraph/detail/strided.h"

namespace moegraph::detail {

// A checked Padding.
struct RowMask {
  std::int64_t host_count = 0;
  const std::int32_t* device_count = nullptr;
  Strided<const std::uint8_t> flags;

  bool may_pad(std::int64_t rows) const {
    return device_count != nullptr || flags.data != nullptr || host_count < rows;
  }

  MOEGRAPH_HD bool padded(std::int64_t row) const {
    // Both are read before either is tested, so that a GPU waits for them together.
    const std::int32_t count = device_count != nullptr ? *device_count : 0;
    const std::uint8_t flag = flags.data != nullptr ? flags(row) : 0;
    return row >= (device_count != nullptr ? count : host_count) || flag != 0;
  }
};

}  // namespace moegraph::detail
