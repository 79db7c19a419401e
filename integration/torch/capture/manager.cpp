#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <memory>
#include <utility>

#include "bindings.h"
#include "capture/backend.h"
#include "capture/companion.h"
#include "capture/frame.h"
#include "moegraph/manager.h"
#include "tensors.h"

namespace moegraph::python {
namespace {

using nb::literals::operator""_a;

nb::dict to_dict(const Stats& stats) {
  const nb::handle dict(reinterpret_cast<PyObject*>(&PyDict_Type));
  nb::dict buckets;
  for (const auto& [rows, each] : stats.buckets) {
    buckets[nb::int_(rows)] =
        dict("hits"_a = each.hits, "captures"_a = each.captures,
             "capture_seconds"_a = each.capture_seconds, "graphs"_a = each.graphs,
             "segments"_a = each.segments, "bytes"_a = each.bytes);
  }
  const EagerReasons& why = stats.eager_reasons;
  const nb::object reasons =
      dict("too_many_rows"_a = why.too_many_rows, "max_graphs"_a = why.max_graphs,
           "memory_budget"_a = why.memory_budget, "debug"_a = why.debug,
           "changing_state"_a = why.changing_state, "aliases"_a = why.aliases,
           "padding"_a = why.padding);
  return nb::borrow<nb::dict>(dict(
      "captures"_a = stats.captures, "replays"_a = stats.replays, "eager_runs"_a = stats.eager_runs,
      "padded_rows"_a = stats.padded_rows, "invalidations"_a = stats.invalidations,
      "graphs"_a = stats.graphs, "segments"_a = stats.segments, "bytes"_a = stats.bytes,
      "eager_reasons"_a = reasons, "buckets"_a = buckets));
}

// In C++, where no KeyboardInterrupt can come between a change and its undoing.
class NoGrad {
 public:
  NoGrad() { aoti_torch_grad_mode_set_enabled(false); }
  ~NoGrad() { aoti_torch_grad_mode_set_enabled(was_enabled_); }
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;

 private:
  bool was_enabled_ = aoti_torch_grad_mode_is_enabled();
};

class PythonManager {
 public:
  PythonManager(PythonBackend& backend, std::vector<std::int64_t> buckets, std::int64_t max_graphs,
                std::optional<std::int64_t> memory_budget, bool debug, nb::handle warn)
      : backend_(backend) {
    ManagerOptions options{Buckets(std::move(buckets)), max_graphs, memory_budget, debug};
    options.warn = [this, held = references_.hold(warn)](const Warning& warning) {
      nb::handle(held.get())(warning, backend_.key(), keys_.keys());
    };
    manager_ = std::make_unique<Manager>(
        std::shared_ptr<Backend>(references_.hold(nb::find(backend)), &backend),
        std::move(options));
  }

  nb::tuple run(const nb::callable& step, nb::handle arguments, nb::handle key,
                std::optional<std::int64_t> bucket, bool borrow) {
    const auto use = use_backend(key);
    const NoGrad no_grad;
    const KeyedStep keyed{step, key, number_of(key)};
    const Results results =
        manager_->run([this, &keyed](Frame& frame) { return run_pass(keyed, frame); },
                      to_values(arguments, references_), {keyed.number, bucket, borrow});

    nb::list tensors;
    for (const Tensor& result : results.tensors) {
      tensors.append(borrow ? view_in_python(result) : to_python(result));
    }
    const auto* companion = static_cast<const PythonCompanion*>(results.companion.get());
    return nb::make_tuple(tensors, companion != nullptr ? companion->object() : Py_None);
  }

  void capture(const nb::callable& step, nb::handle examples, nb::handle key,
               const nb::callable& progress) {
    const auto use = use_backend(key);
    const NoGrad no_grad;
    const KeyedStep keyed{step, key, number_of(key)};
    manager_->capture([&](Frame& frame) { return run_pass(keyed, frame); },
                      to_values(examples, references_), keyed.number,
                      [&](std::int64_t done, std::int64_t total) { progress(done, total); });
  }

  nb::dict stats() {
    const auto use = use_backend();
    return to_dict(manager_->stats());
  }

  void reset() {
    const auto use = use_backend();
    manager_->reset();
    keys_.clear();
  }

  int traverse(visitproc visit, void* arg) const {
    Py_VISIT(keys_.ptr());
    return references_.traverse(visit, arg);
  }

  void clear() { manager_.reset(); }

 private:
  struct KeyedStep {
    nb::handle step;
    nb::handle key;
    std::uint64_t number;  // stands for the key in C++
  };

  Outputs run_pass(const KeyedStep& keyed, Frame& frame) {
    Outputs outputs = run_step(keyed.step, frame, references_);
    // The manager is about to keep a graph under this key, or a note of what padding does.
    const bool is_noted = frame.pass() == Pass::kWarmUp && outputs.companion &&
                          outputs.companion->padded_rows() >= PaddedRows::kKeptOut;
    if (is_noted || frame.pass() == Pass::kRecord) keep_key(keyed.key, keyed.number);
    return outputs;
  }

  // Only the manager keeps `backend_` alive.
  PythonBackend::Use use_backend(nb::handle key = {}) {
    if (!manager_) throw CaptureError("moegraph.graphed: the step has been garbage-collected");
    return {backend_, references_, key};
  }

  std::uint64_t number_of(nb::handle key) {
    const nb::object known = keys_.get(key, nb::none());
    return known.is_none() ? next_key_++ : nb::cast<std::uint64_t>(known);
  }

  void keep_key(nb::handle key, std::uint64_t number) {
    const std::int64_t invalidations = manager_->stats().invalidations;
    if (std::exchange(invalidations_, invalidations) != invalidations) keys_.clear();
    keys_[key] = number;
  }

  References references_;
  PythonBackend& backend_;
  std::unique_ptr<Manager> manager_;
  nb::dict keys_;  // only those that were captured, so that max_graphs bounds them too
  std::uint64_t next_key_ = 0;
  std::int64_t invalidations_ = 0;  // when a key was last kept
};

}  // namespace

void bind_manager(nb::module_& module) {
  const nb::exception<CaptureError> error(module, "CaptureError", PyExc_RuntimeError);
  error.attr("__doc__") = "A step did something that a replay could not repeat.";

  nb::class_<Warning>(module, "LimitWarning")
      .def_ro("message", &Warning::message)
      .def_ro("limit", &Warning::limit)
      .def_ro("layout", &Warning::layout)
      .def_ro("argument", &Warning::argument)
      .def_prop_ro("is_of_key",
                   [](const Warning& self) { return self.cause == Warning::Cause::kChangingKey; });

  const ManagerOptions defaults;
  module.attr("DEFAULT_BUCKETS") = to_python(defaults.buckets.sizes());
  module.attr("DEFAULT_MAX_GRAPHS") = defaults.max_graphs;

  nb::class_<PythonBackend>(module, "Backend", collectable<PythonBackend>())
      .def(nb::init<nb::handle, nb::object>(), "device"_a, "recorder"_a);

  nb::class_<PythonManager>(module, "Manager", collectable<PythonManager>())
      .def(nb::init<PythonBackend&, std::vector<std::int64_t>, std::int64_t,
                    std::optional<std::int64_t>, bool, nb::handle>(),
           "backend"_a, "buckets"_a, "max_graphs"_a, "memory_budget"_a.none(), "debug"_a, "warn"_a)
      .def("run", &PythonManager::run, "step"_a, "arguments"_a, "key"_a, "bucket"_a.none(),
           "borrow"_a)
      .def("capture", &PythonManager::capture, "step"_a, "examples"_a, "key"_a, "progress"_a)
      .def("stats", &PythonManager::stats)
      .def("reset", &PythonManager::reset);
}

}  // namespace moegraph::python
