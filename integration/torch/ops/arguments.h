#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "current_stream.h"
#include "moegraph/rows.h"
#include "ops/operands.h"
#include "references.h"

namespace moegraph::python {

// What a call of a binding is for. ops/operation.py chooses.
enum class Mode : std::uint8_t {
  kEager,     // runs it, unless a tensor needs torch's dispatcher: then it is as kCheck
  kCheck,     // checks the Python types and gradients, and touches no memory
  kOperator,  // runs it: the call has come through the dispatcher
  kRecord,    // as kOperator on a CPU, but keeps the launches for `recording` and runs none
};

// Before any Arguments.
void import_argument_types();

// The one reader of an operation's Python arguments, which it takes by name from a dict. It checks
// their types, and the operation their values. A name must be a string literal.
class Arguments {
 public:
  Arguments(const char* operation, nb::handle named, Mode mode)
      : operation_(operation), named_(named), mode_(mode) {}

  nb::handle operator[](const char* name) const;

  bool flag(const char* name) const;
  std::int64_t integer(const char* name, const char* expected = "an int") const;
  std::optional<std::int64_t> optional_integer(const char* name) const;
  float real(const char* name, const char* expected = "a float") const;

  // `words` spells the enumerators, in their order.
  template <class Enum>
  Enum choice(const char* name, std::initializer_list<std::string_view> words) const {
    return static_cast<Enum>(index_of_word(name, words));
  }

  // Views are valid while this lives. In a call that will not run, they are empty.
  TensorView tensor(const char* name, nb::handle value, Use use);
  TensorView input(const char* name) { return tensor(name, (*this)[name], Use::kRead); }
  std::optional<TensorView> optional_input(const char* name);
  ScalarOrTensor<std::int64_t> integer_or_tensor(const char* name);
  ScalarOrTensor<float> real_or_tensor(const char* name);

  // `value`, which must be of `kind`, a result tuple's class.
  nb::handle tuple(const char* name, nb::handle value, nb::handle kind) const;

  // `given`, or for None a new tensor on the device of the first one that was read.
  std::pair<nb::object, TensorView> output(const char* name, nb::handle given, DType dtype,
                                           const Dims& shape);

  bool will_run() const { return mode_ != Mode::kCheck; }

  template <class Operation>
  void run(const Operation& operation) {
    if (!will_run()) return;
    check_apart(operation_, operands_);
    if (mode_ == Mode::kRecord) {
      HostStream recorder(current_stream(Device::cpu()).host().threads());
      recorder.begin_recording();
      operation(recorder);
      launches_ = recorder.end_recording();
      return;
    }
    {
      const nb::gil_scoped_release released;
      operation(current_stream(device_));
    }
    note_writes();
  }

  // The recorded `Launches`, or None if the binding should be called each time.
  nb::object recording();

  // TypeError and ValueError: "moegraph.gate: k is 2.0 (float); expected an int".
  [[noreturn]] void refuse_type(const char* name, nb::handle value,
                                std::string_view expected) const;
  [[noreturn]] void refuse(const char* name, std::string_view problem) const;

 private:
  int index_of_word(const char* name, std::initializer_list<std::string_view> words) const;
  void check_no_gradient(const char* name, nb::handle tensor) const;
  void note_writes() const;

  const char* operation_;
  nb::handle named_;
  Mode mode_;
  nb::handle first_;
  Device device_;
  std::vector<Operand> operands_;
  std::vector<nb::handle> written_;
  std::vector<nb::object> copies_;
  std::vector<nb::object> kept_;  // by a recording, like what follows
  std::int64_t workspace_bytes_ = 0;
  HostStream::Launches launches_;
};

}  // namespace moegraph::python
