// Loading this module also registers torch.ops.moegraph.*.

#include <nanobind/nanobind.h>

#include "capture/manager.h"
#include "moegraph/detail/portable.h"
#include "moegraph/rows.h"
#include "ops/direct.h"
#include "tools/doctor.h"
#include "tools/sweep.h"

NB_MODULE(_native, module) {
  // A step in a script's globals outlives this module, and is no leak.
  nanobind::set_leak_warnings(false);
  module.doc() = "The compiled part of moegraph.";
  module.attr("WITH_CUDA") = moegraph::detail::kWithCuda;
  module.attr("MAX_EXPERTS") = moegraph::kMaxExperts;
  module.attr("MAX_PICKS") = moegraph::kMaxPicks;
  module.attr("MAX_BLOCK_SIZE") = moegraph::kMaxBlockSize;
  moegraph::python::bind_capture(module);
  moegraph::python::bind_direct_calls(module);
  moegraph::python::bind_support(module);
  moegraph::python::bind_sweep(module);
}
