#include "capture_binding.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <utility>

#include "capture_backend.h"
#include "capture_frame.h"
#include "capture_tensors.h"
#include "moegraph/manager.h"

namespace moegraph::python {
namespace {

using nb::literals::operator""_a;

class PythonManager {
 public:
  PythonManager(PythonBackend& backend, std::vector<std::int64_t> buckets, std::int64_t max_graphs)
      : backend_(backend),
        manager_(std::make_unique<Manager>(
            std::shared_ptr<Backend>(references_.hold(nb::find(backend)), &backend),
            ManagerOptions{Buckets(std::move(buckets)), max_graphs})) {}

  nb::tuple run(const nb::callable& step, nb::handle arguments, nb::handle key,
                std::optional<std::int64_t> bucket, bool borrow) {
    Manager& manager = this->manager();
    const PythonBackend::Use use(backend_, references_);
    backend_.begin_call();
    const nb::object known = keys_.get(key, nb::none());
    const std::uint64_t number = known.is_none() ? next_key_++ : nb::cast<std::uint64_t>(known);
    const Results results =
        manager.run([&](Frame& frame) { return run_step(step, frame, references_); },
                    to_values(arguments, references_), {number, bucket, borrow});
    if (results.pass == Pass::kWarmUp) {
      if (manager.stats().graphs == 1) keys_.clear();  // the others, if any, were stale
      keys_[key] = number;
    }

    nb::list tensors;
    for (const Tensor& result : results.tensors) {
      const nb::object tensor = to_python(result);
      tensors.append(borrow && result.rank() > 0 ? tensor.attr("narrow")(0, 0, result.shape[0])
                                                 : tensor);
    }
    return nb::make_tuple(tensors, to_python(results.companion.get()));
  }

  nb::dict stats() {
    const Manager& manager = this->manager();
    const PythonBackend::Use use(backend_, references_);
    const Stats stats = manager.stats();
    nb::dict counts;
    counts["captures"] = stats.captures;
    counts["replays"] = stats.replays;
    counts["eager_runs"] = stats.eager_runs;
    counts["padded_rows"] = stats.padded_rows;
    counts["invalidations"] = stats.invalidations;
    counts["graphs"] = stats.graphs;
    counts["segments"] = stats.segments;
    return counts;
  }

  void reset() {
    Manager& manager = this->manager();
    const PythonBackend::Use use(backend_, references_);
    manager.reset();
    keys_.clear();
  }

  int traverse(visitproc visit, void* arg) const {
    Py_VISIT(keys_.ptr());
    return references_.traverse(visit, arg);
  }

  void clear() { manager_.reset(); }

 private:
  // Also vouches for `backend_`, which the manager keeps alive.
  Manager& manager() {
    if (!manager_) throw CaptureError("moegraph.graphed: the step has been garbage-collected");
    return *manager_;
  }

  References references_;
  PythonBackend& backend_;
  std::unique_ptr<Manager> manager_;
  nb::dict keys_;  // only those that have a graph, so that max_graphs bounds them too
  std::uint64_t next_key_ = 0;
};

}  // namespace

void bind_capture(nb::module_& module) {
  import_torch_types();
  const nb::exception<CaptureError> error(module, "CaptureError", PyExc_RuntimeError);
  error.attr("__doc__") = "A step did something that a replay could not repeat.";
  bind_frame(module);

  const ManagerOptions defaults;
  const nb::tuple default_buckets = to_python(defaults.buckets.sizes());
  module.attr("DEFAULT_BUCKETS") = default_buckets;
  module.attr("DEFAULT_MAX_GRAPHS") = defaults.max_graphs;

  nb::class_<PythonBackend>(module, "Backend", collectable<PythonBackend>())
      .def(nb::init<nb::handle, nb::object>(), "device"_a, "recorder"_a);

  nb::class_<PythonManager>(module, "Manager", collectable<PythonManager>())
      .def(nb::init<PythonBackend&, std::vector<std::int64_t>, std::int64_t>(), "backend"_a,
           "buckets"_a = default_buckets, "max_graphs"_a = defaults.max_graphs)
      .def("run", &PythonManager::run, "step"_a, "arguments"_a, "key"_a = nb::none(),
           "bucket"_a = nb::none(), "borrow"_a = false)
      .def("stats", &PythonManager::stats)
      .def("reset", &PythonManager::reset);
}

}  // namespace moegraph::python
