#pragma once

#include <nanobind/nanobind.h>

namespace moegraph::python {

// What `moegraph doctor` asks of the build and the machine.
void bind_support(nanobind::module_& module);

}  // namespace moegraph::python
