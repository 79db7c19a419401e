#pragma once

#include "machine.h"

namespace moegraph::standin {

// A kernel of torch or of a library under it. Its machine code cannot run here, so it does nothing
// beyond `side_effect`, and marks its operator as superseded by the CPU's kernel.
cudaError_t launch_foreign(cudaStream_t stream, emulator::Work side_effect = [] {});

}  // namespace moegraph::standin
