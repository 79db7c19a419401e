#pragma once

#include <vector>

#include "moegraph/stream.h"
#include "references.h"

namespace moegraph::python {

// Recorded work of the CPU's kernels, which Python calls as a function.
struct Launches {
  HostStream::Launches work;
  std::vector<nb::object> kept;  // whatever owns the memory that it addresses
};

}  // namespace moegraph::python
