#pragma once

#include "references.h"

namespace moegraph::python {

// Adds `follow`, which reports the calls, lines and returns of a function.
//
// sys.settrace would do, but for two things. It calls Python for each of the many frames that are
// of no interest. And after each event it writes a frame's variables back, which undoes what
// another thread has meanwhile stored in a closure.
void bind_follow(nb::module_& module);

}  // namespace moegraph::python
