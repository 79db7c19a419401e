#pragma once

#include <nanobind/nanobind.h>

namespace moegraph::python {

// Adds what _native.pyi describes of the capture manager.
void bind_capture(nanobind::module_& module);

}  // namespace moegraph::python
