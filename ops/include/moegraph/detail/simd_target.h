#pragma once

#include <string_view>

namespace moegraph::detail {

// The name of the CPU kernels in use on this processor.
std::string_view simd_target();

}  // namespace moegraph::detail
