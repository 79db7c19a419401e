// What `moegraph bench --sweep` asks of the launch plans.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "moegraph/detail/checker.h"
#include "moegraph/detail/portable.h"
#include "moegraph/detail/sweep.h"

namespace moegraph::python {
namespace {

detail::GpuTraits traits_of(std::optional<int> device) {
  if (!device) return detail::kH100;
  if constexpr (detail::kWithCuda) {
    if (*device >= 0 && *device < cuda_device_count()) return detail::gpu_traits(*device);
  }
  detail::Checker("describe_plan", Device::cpu())
      .fail("device is {}; expected None or the index of one of {} GPUs", *device,
            cuda_device_count());
}

}  // namespace

void bind_sweep(nb::module_& module) {
  using nb::literals::operator""_a;
  using detail::Threshold;
  nb::class_<Threshold>(module, "Threshold")
      .def_ro("name", &Threshold::name)
      .def_ro("operations", &Threshold::operations)
      .def_ro("value", &Threshold::value)
      .def_ro("default", &Threshold::default_value)
      .def_ro("candidates", &Threshold::candidates);
  module.def("thresholds", &detail::thresholds);
  module.def("set_thresholds", &detail::set_thresholds, "values"_a);
  module.def(
      "describe_plan",
      [](const std::string& operation, std::int64_t rows, std::int64_t columns, std::int64_t k,
         std::int64_t block_size, std::int64_t groups, std::optional<int> device) {
        return detail::describe_plan({operation, rows, columns, k, block_size, groups},
                                     traits_of(device));
      },
      "operation"_a, "rows"_a, "columns"_a, "k"_a = 8, "block_size"_a = 16, "groups"_a = 1,
      "device"_a = nb::none());
}

}  // namespace moegraph::python
