#include "capture/frame.h"

#include <memory>
#include <utility>

#include "bindings.h"
#include "capture/companion.h"
#include "moegraph/backend.h"
#include "tensors.h"

namespace moegraph::python {
namespace {

// Python may keep this for ever, in a traceback for one, so it lets go of the frame in time.
struct PythonFrame {
  Frame* frame;
  References* references;

  Frame* operator->() const {
    if (frame == nullptr) {
      throw CaptureError("moegraph.graphed: a frame was used after its step or break had returned");
    }
    return frame;
  }
};

nb::object call_with_frame(nb::handle function, Frame& frame, References& references) {
  const nb::object lent = nb::cast(PythonFrame{&frame, &references});
  const auto expire = [](PythonFrame* view) { view->frame = nullptr; };
  const std::unique_ptr<PythonFrame, decltype(expire)> loan(nb::inst_ptr<PythonFrame>(lent));
  return function(lent);
}

nb::list run_break(const PythonFrame& self, const nb::callable& work) {
  // The frame is checked before its references are touched.
  return to_python(
      self->eager([references = self.references, held = self.references->hold(work)](Frame& frame) {
        return to_values(call_with_frame(held.get(), frame, *references), *references);
      }));
}

}  // namespace

void bind_frame(nb::module_& module) {
  nb::enum_<Pass>(module, "Pass")
      .value("EAGER", Pass::kEager)
      .value("WARM_UP", Pass::kWarmUp)
      .value("RECORD", Pass::kRecord)
      .value("REPLAY", Pass::kReplay);
  nb::enum_<PaddedRows>(module, "PaddedRows")
      .value("HARMLESS", PaddedRows::kHarmless)
      .value("HANDLED", PaddedRows::kHandled)
      .value("KEPT_OUT", PaddedRows::kKeptOut)
      .value("LEAKED", PaddedRows::kLeaked);

  using Self = const PythonFrame&;
  nb::class_<PythonFrame>(module, "Frame")
      .def_prop_ro("kind", [](Self self) { return self->pass(); })
      .def_prop_ro("arguments", [](Self self) { return to_python(self->arguments()); })
      .def_prop_ro("rows", [](Self self) { return self->rows(); })
      .def_prop_ro("live_rows", [](Self self) { return to_python(self->live_rows()); })
      .def_prop_ro("live_count", [](Self self) { return self->live_count(); })
      .def("eager", &run_break)
      .def("mark_written", [](Self self, std::size_t argument) { self->mark_written(argument); });
}

Outputs run_step(nb::handle step, Frame& frame, References& references) {
  const nb::object returned = call_with_frame(step, frame, references);
  if (!nb::isinstance<nb::tuple>(returned) || nb::len(returned) != 2) {
    throw nb::type_error("moegraph.graphed: a step must return (values, companion)");
  }
  Outputs outputs{to_values(returned[0], references)};
  if (const nb::object companion = returned[1]; !companion.is_none()) {
    outputs.companion = std::make_shared<PythonCompanion>(references.hold(companion));
  }
  return outputs;
}

}  // namespace moegraph::python
