// Loading this module also registers torch.ops.moegraph.*.

#include <nanobind/nanobind.h>

#include "capture_binding.h"
#include "moegraph/detail/portable.h"

NB_MODULE(_native, module) {
  module.doc() = "The compiled part of moegraph.";
  module.attr("WITH_CUDA") = moegraph::detail::kWithCuda;
  moegraph::python::bind_capture(module);
}
