#pragma once

#include <nanobind/nanobind.h>

namespace moegraph::python {

// Adds a function for each operation, which runs it without torch's dispatcher.
void bind_direct_calls(nanobind::module_& module);

}  // namespace moegraph::python
