// What `moegraph doctor` asks of the build and the machine.

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "moegraph/detail/checker.h"
#include "moegraph/detail/gpu_support.h"
#include "moegraph/detail/portable.h"
#include "moegraph/detail/simd_target.h"

namespace moegraph::python {

void bind_doctor(nb::module_& module) {
  using detail::GpuSupport;
  nb::class_<GpuSupport>(module, "GpuSupport")
      .def_ro("driver_version", &GpuSupport::driver_version)
      .def_ro("toolkit_version", &GpuSupport::toolkit_version)
      .def_ro("architectures", &GpuSupport::architectures);
  module.def("simd_target", &detail::simd_target);
  module.def("gpu_support", [] {
    if constexpr (detail::kWithCuda) return detail::gpu_support();
    return GpuSupport{};
  });
  module.def("require_gpu", [](int device) {
    const detail::Checker refuses_a_build_without_cuda("doctor", Device::cuda(device));
    if constexpr (detail::kWithCuda) detail::require_gpu(device);
  });
}

}  // namespace moegraph::python
