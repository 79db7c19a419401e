// The kernels that a CPU graph runs in place of torch's. See capture/backends/cpu_kernels.py.

#include "capture/launches.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "current_stream.h"
#include "moegraph/detail/attention.h"
#include "moegraph/detail/small_operators.h"
#include "tensors.h"

namespace moegraph::python {
namespace {

class Recorder {
 public:
  Recorder() { stream.begin_recording(); }

  TensorView view(nb::handle tensor) {
    kept_.push_back(nb::borrow(tensor));
    References checked;
    const Tensor held = to_tensor(tensor, checked);
    return static_cast<const TensorView&>(held);
  }

  std::optional<Launches> finish(bool is_taken = true) {
    if (!is_taken) return std::nullopt;
    return Launches{stream.end_recording(), std::move(kept_)};
  }

  HostStream stream{torch_threads()};

 private:
  std::vector<nb::object> kept_;
};

auto pointwise(detail::Pointwise function, nb::handle out, nb::handle a, const nb::args& b) {
  Recorder recorder;
  const auto second = b.size() > 0 ? std::optional(recorder.view(b[0])) : std::nullopt;
  return recorder.finish(
      detail::pointwise(function, recorder.view(a), second, recorder.view(out), recorder.stream));
}

auto copy_to_slice(nb::handle source, nb::handle index, nb::handle target) {
  Recorder recorder;
  return recorder.finish(detail::copy_to_slice(recorder.view(source), recorder.view(index),
                                               recorder.view(target), recorder.stream));
}

auto row_means(nb::handle x, nb::handle out) {
  Recorder recorder;
  return recorder.finish(detail::row_means(recorder.view(x), recorder.view(out), recorder.stream));
}

auto attend(nb::handle queries, nb::handle keys, nb::handle values, nb::handle mask,
            nb::handle length, float scale, nb::handle out) {
  Recorder recorder;
  detail::attend(
      recorder.view(queries),
      {recorder.view(keys), recorder.view(values), recorder.view(mask), recorder.view(length)},
      scale, recorder.view(out), recorder.stream);
  return recorder.finish();
}

Launches joined(const std::vector<Launches>& parts) {
  Launches all;
  for (const Launches& part : parts) {
    all.work.insert(all.work.end(), part.work.begin(), part.work.end());
    all.kept.insert(all.kept.end(), part.kept.begin(), part.kept.end());
  }
  return all;
}

}  // namespace

void bind_launches(nb::module_& module) {
  nb::class_<Launches>(module, "Launches")
      .def_static("joined", &joined)
      .def("__call__", [](const Launches& launches) {
        const nb::gil_scoped_release released;
        torch_threads().replay(launches.work);
      });
  using detail::Pointwise;
  nb::enum_<Pointwise>(module, "Pointwise")
      .value("COPY", Pointwise::kCopy)
      .value("NEG", Pointwise::kNeg)
      .value("RSQRT", Pointwise::kRsqrt)
      .value("ADD", Pointwise::kAdd)
      .value("SUB", Pointwise::kSub)
      .value("MUL", Pointwise::kMul)
      .value("DIV", Pointwise::kDiv);
  module.def("pointwise", &pointwise);
  module.def("copy_to_slice", &copy_to_slice);
  module.def("row_means", &row_means);
  module.def("attend", &attend);
}

}  // namespace moegraph::python
