#pragma once

#include <memory>

#include "moegraph/frame.h"
#include "references.h"

namespace moegraph::python {

// Forwards the manager's questions to a Python object, a `Companion` of capture/tracing.
std::shared_ptr<Companion> to_companion(Reference object);

// That object, or None.
nb::object to_python(const Companion* companion);

}  // namespace moegraph::python
