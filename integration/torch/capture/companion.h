#pragma once

#include <nanobind/stl/string.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "moegraph/detail/extent.h"
#include "moegraph/frame.h"
#include "references.h"

namespace moegraph::python {

// Forwards the manager's questions to a Python object, a `Companion` of capture/tracing.
class PythonCompanion final : public Companion {
 public:
  explicit PythonCompanion(Reference object)
      : object_(std::move(object)),
        padded_rows_(nb::cast<PaddedRows>(this->object().attr("padded_rows"))) {
    for (const nb::handle each : this->object().attr("footprint")) {
      const detail::Extent extent{nb::cast<std::intptr_t>(each[0]),
                                  nb::cast<std::intptr_t>(each[1])};
      (nb::cast<bool>(each[2]) ? written_ : read_).push_back({extent, nb::object(each[3])});
    }
  }

  nb::handle object() const { return object_.get(); }

  bool is_stale() const override {
    const nb::object guard = this->guard();
    return !guard.is_none() && static_cast<bool>(nb::bool_(guard.attr("is_stale")()));
  }
  std::string staleness() const override {
    return nb::cast<std::string>(guard().attr("staleness")());
  }
  bool has_changed_again() override { return nb::cast<bool>(guard().attr("has_changed_again")()); }
  PaddedRows padded_rows() const override { return padded_rows_; }

  void after_replay() override {
    if (const nb::object check = object().attr("after_replay"); !check.is_none()) check();
  }

  bool undo() override {
    const nb::object undo = object().attr("undo");
    return !undo.is_none() && nb::cast<bool>(undo());
  }

  bool conflicts_with(const TensorView& argument, bool is_written) const override {
    if (written_.empty() && !is_written) return false;
    const auto meets = [extent = detail::extent_of(argument)](const State& state) {
      return state.extent.meets(extent) && !state.storage().is_none();
    };
    return std::ranges::any_of(written_, meets) ||
           (is_written && std::ranges::any_of(read_, meets));
  }

 private:
  nb::object guard() const { return object().attr("guard"); }

  struct State {
    detail::Extent extent;
    nb::object storage;  // a weak reference: once that is freed, the addresses are another's
  };

  Reference object_;
  PaddedRows padded_rows_;
  std::vector<State> read_;
  std::vector<State> written_;
};

}  // namespace moegraph::python
