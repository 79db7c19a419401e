#pragma once

#include "moegraph/detail/team_threads.h"
#include "moegraph/stream.h"

namespace moegraph::python {

// torch's intra-op threads.
const detail::TeamThreads& torch_threads();

// Where torch would run an operator on `device` now: its current CUDA stream, or this thread's
// host stream, which has those threads. Valid until the calling thread ends.
Stream current_stream(Device device);

}  // namespace moegraph::python
