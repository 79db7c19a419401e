#pragma once

#include <nanobind/nanobind.h>

namespace moegraph::python {

void bind_sweep(nanobind::module_& module);

}  // namespace moegraph::python
