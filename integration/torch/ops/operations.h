#pragma once

// What the operations' bindings share. They stand in routing.cpp, products.cpp and sampling.cpp.

#include <algorithm>

#include "ops/arguments.h"

namespace moegraph::python {

void bind_operation(nb::module_& module, const char* name, nb::object (*call)(Arguments&));
void bind_routing(nb::module_& module);
void bind_products(nb::module_& module);
void bind_sampling(nb::module_& module);

// The classes of results.py, kept for the life of the process.
struct Kind {
  nb::handle type;
  Py_ssize_t fields;
};
struct Kinds {
  Kind gating, alignment, history, tally, projection, mixture;
  Kind samples, scored_samples, detailed_samples, verified, detailed_verified;
};
inline Kinds kinds;

// A result tuple, filled field by field from `out=` or with new tensors.
class Result {
 public:
  Result(Arguments& args, const Kind& kind, nb::handle out)
      : args_(args), out_(out.is_none() ? out : args.tuple("out", out, kind.type)) {
    // As tuple.__new__ does it. The named tuple's own constructor is Python, and slow.
    auto* type = reinterpret_cast<PyTypeObject*>(kind.type.ptr());
    fields_ = nb::steal(type->tp_alloc(type, kind.fields));
    if (!fields_) nb::raise_python_error();
  }

  nb::object given() const { return out_.is_none() ? nb::none() : nb::object(out_[filled_]); }

  TensorView next(const char* name, DType dtype, const Dims& shape) {
    auto [tensor, view] = args_.output(name, given(), dtype, shape);
    PyTuple_SET_ITEM(fields_.ptr(), filled_++, tensor.release().ptr());
    return view;
  }

  // As `next` for a field that was asked for. Any other is None.
  std::optional<TensorView> next_if(bool asked, const char* name, DType dtype, const Dims& shape) {
    if (asked) return next(name, dtype, shape);
    if (!given().is_none()) args_.refuse(name, "is given, but not asked for; expected None");
    PyTuple_SET_ITEM(fields_.ptr(), filled_++, nb::none().release().ptr());
    return std::nullopt;
  }

  // Once every field is filled.
  nb::object finish() const { return fields_; }

 private:
  Arguments& args_;
  nb::handle out_;
  nb::object fields_;
  Py_ssize_t filled_ = 0;
};

// Outputs are made before the operation checks its arguments. So sizes are kept within the limits,
// and a bad argument is refused by its name, not by torch's allocator.
inline std::int64_t size(const TensorView& tensor, int axis, int rank = 2) {
  return tensor.rank() == rank ? tensor.shape[axis] : 0;
}
inline std::int64_t within(std::int64_t value, std::int64_t most) {
  return std::clamp<std::int64_t>(value, 1, most);
}

inline bool is_pair(nb::handle value) {
  return nb::isinstance<nb::tuple>(value) && nb::len(value) == 2;
}

inline Padding read_padding(Arguments& args) {
  Padding padding{.is_padding = args.optional_input("is_padding")};
  if (!args["num_valid"].is_none()) padding.num_valid = args.integer_or_tensor("num_valid");
  return padding;
}

}  // namespace moegraph::python
