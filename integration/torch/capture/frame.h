#pragma once

#include "moegraph/frame.h"
#include "references.h"

namespace moegraph::python {

// Calls a Python step, which returns (values, companion).
Outputs run_step(nb::handle step, Frame& frame, References& references);

}  // namespace moegraph::python
