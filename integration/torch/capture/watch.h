#pragma once

#include "references.h"

namespace moegraph::python {

// Adds `Watch`, which remembers Python state and tells whether it is still the same. It runs before
// every replay, so it compares flat lists of identities.
void bind_watch(nb::module_& module);

}  // namespace moegraph::python
