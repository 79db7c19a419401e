#pragma once

#include <nanobind/nanobind.h>

#include "moegraph/stats.h"

namespace moegraph::python {

// Nested dicts, keyed by the names of the fields.
nanobind::dict to_python(const Stats& stats);

}  // namespace moegraph::python
