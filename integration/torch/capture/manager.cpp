#include "capture/manager.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <memory>
#include <utility>

#include "capture/backend.h"
#include "capture/blas_workspaces.h"
#include "capture/companion.h"
#include "capture/follow.h"
#include "capture/frame.h"
#include "capture/stats.h"
#include "capture/watch.h"
#include "moegraph/detail/checker.h"
#include "moegraph/detail/cuda_streams.h"
#include "moegraph/detail/portable.h"
#include "moegraph/manager.h"
#include "places.h"
#include "tensors.h"

namespace moegraph::python {
namespace {

using nb::literals::operator""_a;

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
    if (!warn.is_none()) {
      options.warn = [this, held = references_.hold(warn)](const Warning& warning) {
        nb::handle(held.get())(warning.cause, warning.message.c_str(), warning.argument,
                               backend_.key(), keys_.keys());
      };
    }
    manager_ = std::make_unique<Manager>(
        std::shared_ptr<Backend>(references_.hold(nb::find(backend)), &backend),
        std::move(options));
  }

  nb::tuple run(const nb::callable& step, nb::handle arguments, nb::handle key,
                std::optional<std::int64_t> bucket, bool borrow) {
    Manager& manager = this->manager();
    const PythonBackend::Use use(backend_, references_, key);
    const NoGrad no_grad;
    const KeyedStep keyed{step, key, number_of(key)};
    const Results results =
        manager.run([this, &keyed](Frame& frame) { return run_pass(keyed, frame); },
                    to_values(arguments, references_), {keyed.number, bucket, borrow});

    nb::list tensors;
    for (const Tensor& result : results.tensors) {
      tensors.append(borrow ? view_in_python(result) : to_python(result));
    }
    return nb::make_tuple(tensors, to_python(results.companion.get()));
  }

  void capture(const nb::callable& step, nb::handle examples, nb::handle key,
               const nb::callable& progress) {
    Manager& manager = this->manager();
    const PythonBackend::Use use(backend_, references_, key);
    const NoGrad no_grad;
    const KeyedStep keyed{step, key, number_of(key)};
    manager.capture([&](Frame& frame) { return run_pass(keyed, frame); },
                    to_values(examples, references_), keyed.number,
                    [&](std::int64_t done, std::int64_t total) { progress(done, total); });
  }

  nb::dict stats() {
    const Manager& manager = this->manager();
    const PythonBackend::Use use(backend_, references_);
    return to_python(manager.stats());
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

  // Also vouches for `backend_`, which the manager keeps alive.
  Manager& manager() {
    if (!manager_) throw CaptureError("moegraph.graphed: the step has been garbage-collected");
    return *manager_;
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

void bind_capture(nb::module_& module) {
  import_torch_types();
  const nb::exception<CaptureError> error(module, "CaptureError", PyExc_RuntimeError);
  error.attr("__doc__") = "A step did something that a replay could not repeat.";
  bind_companion(module);
  bind_follow(module);
  bind_frame(module);
  bind_places(module);
  bind_watch(module);

  nb::enum_<Warning::Cause>(module, "WarningCause")
      .value("MEMORY_BUDGET", Warning::Cause::kMemoryBudget)
      .value("TOO_MANY_BUCKETS", Warning::Cause::kTooManyBuckets)
      .value("CHANGING_KEY", Warning::Cause::kChangingKey)
      .value("CHANGING_ARGUMENT", Warning::Cause::kChangingArgument)
      .value("CHANGING_STATE", Warning::Cause::kChangingState)
      .value("MIXES_ROWS", Warning::Cause::kMixesRows);

  const ManagerOptions defaults;
  const nb::tuple default_buckets = to_python(defaults.buckets.sizes());
  module.attr("DEFAULT_BUCKETS") = default_buckets;
  module.attr("DEFAULT_MAX_GRAPHS") = defaults.max_graphs;

  module.def("create_stream", [](int device) {
    const detail::Checker refuses_a_build_without_cuda("graphed", Device::cuda(device));
    CUstream_st* stream = nullptr;
    if constexpr (detail::kWithCuda) stream = detail::create_stream(device);
    return reinterpret_cast<std::uintptr_t>(stream);
  });
  module.def("free_blas_workspaces", [](std::uintptr_t stream) {
    free_blas_workspaces(reinterpret_cast<CUstream_st*>(stream));  // NOLINT(*-no-int-to-ptr)
  });

  nb::class_<PythonBackend>(module, "Backend", collectable<PythonBackend>())
      .def(nb::init<nb::handle, nb::object>(), "device"_a, "recorder"_a);

  nb::class_<PythonManager>(module, "Manager", collectable<PythonManager>())
      .def(nb::init<PythonBackend&, std::vector<std::int64_t>, std::int64_t,
                    std::optional<std::int64_t>, bool, nb::handle>(),
           "backend"_a, "buckets"_a = default_buckets, "max_graphs"_a = defaults.max_graphs,
           "memory_budget"_a = nb::none(), "debug"_a = false, "warn"_a = nb::none())
      .def("run", &PythonManager::run, "step"_a, "arguments"_a, "key"_a = nb::none(),
           "bucket"_a = nb::none(), "borrow"_a = false)
      .def("capture", &PythonManager::capture, "step"_a, "examples"_a, "key"_a.none(), "progress"_a)
      .def("stats", &PythonManager::stats)
      .def("reset", &PythonManager::reset);
}

}  // namespace moegraph::python
