#pragma once

// Each adds one part of the module. _native.pyi says what Python sees.

#include "references.h"

namespace moegraph::python {

void bind_places(nb::module_& module);
void bind_tensors(nb::module_& module);
void bind_operations(nb::module_& module);

void bind_cuda_pool(nb::module_& module);
void bind_follow(nb::module_& module);
void bind_frame(nb::module_& module);
void bind_launches(nb::module_& module);
void bind_manager(nb::module_& module);
void bind_watch(nb::module_& module);

void bind_doctor(nb::module_& module);
void bind_sweep(nb::module_& module);

}  // namespace moegraph::python
