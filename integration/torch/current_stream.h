#pragma once

#include "moegraph/stream.h"

namespace moegraph::python {

// Where torch would run an operator on `device` now: its current CUDA stream, or this thread's
// host stream, which shares torch's intra-op threads. Valid until the calling thread ends.
Stream current_stream(Device device);

}  // namespace moegraph::python
