#include "ops/direct_call.h"

#include <nanobind/stl/string_view.h>
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <array>

#include "tensors.h"

namespace moegraph::python {
namespace {

// Kept for the life of the process.
struct Imports {
  nb::handle tensor, parameter, increment_version, empty_on_cpu, requires_grad, data_ptr;
  std::array<nb::handle, 5> kinds;
} imports;

nb::handle type_of(Kind kind) { return imports.kinds[static_cast<std::size_t>(kind)]; }

// A subclass may change what any operator does.
bool is_plain_tensor(nb::handle value) {
  return value.type().is(imports.tensor) || value.type().is(imports.parameter);
}

TensorView plain_view(nb::handle tensor) {
  DirectCall::require(is_plain_tensor(tensor));
  DirectCall::require(!aoti_torch_grad_mode_is_enabled() ||
                      nb::getattr(tensor, imports.requires_grad).is(Py_False));
  References references;
  return to_tensor(tensor, references);  // NOLINT(*-slicing): the call's arguments own it
}

// malloc maps a block of this size anew each time, and faulting it in 4 KiB at a time takes longer
// than any operation takes to fill it.
void ask_for_huge_pages(void* data, std::int64_t bytes) {
  constexpr std::int64_t kHugePage = 2 << 20;
  if (bytes < 16 * kHugePage) return;
  const std::int64_t skipped = -reinterpret_cast<std::intptr_t>(data) & (kHugePage - 1);
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) & -kHugePage, MADV_HUGEPAGE);
}

nb::object as_tuple(const Dims& dims) {
  nb::object tuple = nb::steal(PyTuple_New(dims.rank()));
  for (int axis = 0; axis < dims.rank(); ++axis) {
    PyTuple_SET_ITEM(tuple.ptr(), axis, nb::int_(dims[axis]).release().ptr());
  }
  return tuple;
}

}  // namespace

void import_direct_types() {
  const auto keep = [](nb::object object) { return object.release(); };
  const nb::module_ torch = nb::module_::import_("torch");
  imports.tensor = keep(torch.attr("Tensor"));
  imports.parameter = keep(torch.attr("nn").attr("Parameter"));
  imports.increment_version = keep(torch.attr("_C").attr("_increment_version"));
  // What torch.compile's own code allocates with, at a third of the cost of torch.empty.
  nb::object empty = torch.attr("_C");
  for (const char* name : {"_dynamo", "guards", "_empty_strided_cpu"}) {
    empty = nb::getattr(empty, name, nb::none());
  }
  imports.empty_on_cpu = keep(empty);
  imports.requires_grad = PyUnicode_InternFromString("requires_grad");
  imports.data_ptr = PyUnicode_InternFromString("data_ptr");
  const nb::module_ results = nb::module_::import_("moegraph.results");
  std::ranges::transform(std::array{"Gating", "Alignment", "Samples", "ScoredSamples", "History"},
                         imports.kinds.begin(),
                         [&](const char* name) { return keep(results.attr(name)); });
}

nb::handle DirectCall::peek() const {
  require(position_ < PyTuple_GET_SIZE(arguments_.ptr()));
  return PyTuple_GET_ITEM(arguments_.ptr(), position_);
}

nb::handle DirectCall::object() {
  const nb::handle value = peek();
  ++position_;
  return value;
}

bool DirectCall::skip_none() { return peek().is_none() && object().is_none(); }

template <>
bool DirectCall::next() {
  require(PyBool_Check(peek().ptr()));
  return object().is(Py_True);
}

template <>
std::int64_t DirectCall::next() {
  std::int64_t value = 0;
  require(PyLong_CheckExact(peek().ptr()) && nb::try_cast(object(), value));
  return value;
}

template <>
double DirectCall::next() {
  if (PyFloat_CheckExact(peek().ptr())) return PyFloat_AS_DOUBLE(object().ptr());
  return static_cast<double>(next<std::int64_t>());
}

template <>
std::optional<std::int64_t> DirectCall::next() {
  if (skip_none()) return std::nullopt;
  return next<std::int64_t>();
}

int DirectCall::index_of_word(std::initializer_list<std::string_view> words) {
  std::string_view word;
  require(nb::try_cast(object(), word));
  const auto* found = std::ranges::find(words, word);
  require(found != words.end());
  return static_cast<int>(found - words.begin());
}

TensorView DirectCall::view(nb::handle tensor, Operands::Use use) {
  const TensorView result = plain_view(tensor);
  if (!first_) {
    first_ = tensor;
    device_ = result.device;
  }
  operands_.add({}, result, use);
  if (use == Operands::Use::kWritten) written_.append(tensor);
  return result;
}

TensorView DirectCall::matrix() {
  const TensorView result = input();
  require(result.rank() == 2);
  return result;
}

std::optional<TensorView> DirectCall::optional_input(std::string_view /*name*/) {
  if (skip_none()) return std::nullopt;
  return input();
}

ScalarOrTensor<float> DirectCall::real_or_tensor(std::string_view /*name*/) {
  if (is_plain_tensor(peek())) return input();
  return static_cast<float>(next<double>());
}

ScalarOrTensor<std::int64_t> DirectCall::integer_or_tensor(std::string_view /*name*/) {
  if (is_plain_tensor(peek())) return input();
  return next<std::int64_t>();
}

ScalarOrTensor<std::int64_t> DirectCall::num_valid() {
  return skip_none() ? Padding().num_valid : integer_or_tensor();
}

ScalarOrTensor<std::int64_t> DirectCall::seeds() {
  std::uint64_t bits = 0;
  if (!PyLong_CheckExact(peek().ptr()) || !nb::try_cast(peek(), bits)) return integer_or_tensor();
  ++position_;
  return static_cast<std::int64_t>(bits);
}

TensorView DirectCall::field(nb::handle tuple, Kind kind, int index, Operands::Use use) {
  require(tuple.type().is(type_of(kind)) && index < PyTuple_GET_SIZE(tuple.ptr()));
  return view(PyTuple_GET_ITEM(tuple.ptr(), index), use);
}

std::optional<History> DirectCall::history(Operands::Use use) {
  if (skip_none()) return std::nullopt;
  const nb::handle tuple = object();
  return History{field(tuple, Kind::kHistory, 0, use), field(tuple, Kind::kHistory, 1, use)};
}

std::pair<nb::object, TensorView> DirectCall::allocate(DType dtype, const Dims& shape) const {
  TensorView view = TensorView::contiguous(nullptr, dtype, shape, device_);
  nb::object tensor =
      device_.is_cuda() || imports.empty_on_cpu.is_none() || view.numel() == 0
          ? first_.attr("new_empty")(as_tuple(shape), nb::arg("dtype") = to_python(dtype))
          : imports.empty_on_cpu(as_tuple(shape), as_tuple(view.strides), to_python(dtype));
  view.data = PyLong_AsVoidPtr(tensor.attr(imports.data_ptr)().ptr());
  if (!device_.is_cuda()) ask_for_huge_pages(view.data, view.numel() * size_of(dtype));
  return {std::move(tensor), view};
}

void DirectCall::note_writes() const {
  if (written_.size() > 0) imports.increment_version(written_);
}

DirectCall::Result::Result(DirectCall& call, Kind kind, nb::handle out)
    : call_(call), kind_(kind), out_(out) {
  require(out.is_none() || out.type().is(type_of(kind)));
}

TensorView DirectCall::Result::next(DType dtype, const Dims& shape) {
  if (!out_.is_none()) {
    if (const nb::object tensor = out_[fields_.size()]; !tensor.is_none()) {
      fields_.append(tensor);
      return call_.view(tensor, Operands::Use::kWritten);
    }
  }
  const auto [tensor, view] = call_.allocate(dtype, shape);
  fields_.append(tensor);
  return view;
}

// tuple.__new__(kind, fields), without the named tuple's constructor in Python.
nb::object DirectCall::Result::finish() const {
  PyObject* result = PyTuple_Type.tp_new(reinterpret_cast<PyTypeObject*>(type_of(kind_).ptr()),
                                         nb::make_tuple(fields_).ptr(), nullptr);
  if (result == nullptr) nb::raise_python_error();
  return nb::steal(result);
}

}  // namespace moegraph::python
