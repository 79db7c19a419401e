#pragma once

// Defined only in a build with CUDA.

#include "moegraph/stream.h"

namespace moegraph::detail {

bool is_capturing(Stream stream);

// It is not ordered with the default stream. The caller owns it.
CUstream_st* create_stream(int device);

}  // namespace moegraph::detail
