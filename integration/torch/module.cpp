#include "bindings.h"
#include "moegraph/detail/portable.h"

NB_MODULE(_native, module) {
  using namespace moegraph::python;  // NOLINT(google-build-using-namespace)
  // A step in a script's globals outlives this module, and is no leak.
  nb::set_leak_warnings(false);
  module.doc() = "The compiled part of moegraph.";
  module.attr("WITH_CUDA") = moegraph::detail::kWithCuda;
  for (const auto bind :
       {bind_places, bind_tensors, bind_operations, bind_cuda_pool, bind_follow, bind_frame,
        bind_launches, bind_manager, bind_watch, bind_doctor, bind_sweep}) {
    bind(module);
  }
}
