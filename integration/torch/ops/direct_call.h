#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>
#include <utility>

#include "current_stream.h"
#include "moegraph/history.h"
#include "ops/operands.h"
#include "references.h"

namespace moegraph::python {

// Before any DirectCall.
void import_direct_types();

// The result types of results.py.
enum class Kind : std::uint8_t { kGating, kAlignment, kSamples, kScoredSamples, kHistory };

// Reads the Python arguments of one call in order, as OpArguments reads torch's stack, and makes
// its outputs. It takes only the plainest values, and explains nothing: it throws Declined.
class DirectCall {
 public:
  struct Declined {};

  // A result tuple, filled field by field from `out=` or with new tensors.
  class Result {
   public:
    Result(DirectCall& call, Kind kind, nb::handle out);

    TensorView next(DType dtype, const Dims& shape);
    nb::object finish() const;

   private:
    DirectCall& call_;
    Kind kind_;
    nb::handle out_;
    nb::list fields_;
  };

  explicit DirectCall(nb::handle arguments) : arguments_(arguments) {}

  static void require(bool condition) {
    if (!condition) throw Declined{};
  }

  nb::handle object();
  bool skip_none();  // true, and moves on, if the next argument is None
  template <class T>
  T next();

  TensorView matrix();
  TensorView input() { return view(object(), Operands::Use::kRead); }
  std::optional<TensorView> optional_input(std::string_view name = {});
  ScalarOrTensor<float> real_or_tensor(std::string_view name);
  ScalarOrTensor<std::int64_t> integer_or_tensor(std::string_view name = {});
  ScalarOrTensor<std::int64_t> num_valid();
  ScalarOrTensor<std::int64_t> seeds();
  std::optional<History> history(Operands::Use use = Operands::Use::kRead);
  TensorView field(nb::handle tuple, Kind kind, int index, Operands::Use use);

  template <class Enum>
  Enum choice(std::string_view /*name*/, std::initializer_list<std::string_view> words) {
    return static_cast<Enum>(index_of_word(words));
  }

  // Uninitialised, on the device of the first tensor.
  std::pair<nb::object, TensorView> allocate(DType dtype, const Dims& shape) const;

  template <class Operation>
  void run(const Operation& operation) const {
    operands_.check_apart({});
    const nb::gil_scoped_release released;
    operation(current_stream(device_));
  }

  // Tells autograd and breaks which of the caller's tensors were written to.
  void note_writes() const;

 private:
  nb::handle peek() const;
  TensorView view(nb::handle tensor, Operands::Use use);
  int index_of_word(std::initializer_list<std::string_view> words);

  nb::handle arguments_;  // a tuple, which keeps every tensor in it alive
  Py_ssize_t position_ = 0;
  nb::handle first_;
  Device device_;
  Operands operands_;
  nb::list written_;
};

template <>
bool DirectCall::next();
template <>
double DirectCall::next();
template <>
std::int64_t DirectCall::next();
template <>
std::optional<std::int64_t> DirectCall::next();

}  // namespace moegraph::python
