#include "ops/arguments.h"

#include <fmt/ranges.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <array>

#include "capture/launches.h"
#include "moegraph/detail/checker.h"
#include "tensors.h"

namespace moegraph::python {
namespace {

using detail::formatted;

constexpr int kUsualOperands = 6;

// Kept for the life of the process.
struct Imports {
  nb::handle tensor, parameter, strided, symbolic_int, integral, real, increment_version,
      empty_on_cpu;
} imports;

// The interned form of a string literal, by its address. Literals that collide take turns. nanobind
// has such a cache too, but not for a literal that was passed on as a pointer.
nb::handle key(const char* literal) {
  constexpr std::size_t kSlots = 4096;
  static std::array<std::pair<const char*, nb::handle>, kSlots> interned;
  auto& [text, name] = interned[reinterpret_cast<std::uintptr_t>(literal) % kSlots];
  if (text != literal)
    std::tie(text, name) = std::pair(literal, PyUnicode_InternFromString(literal));
  return name;
}

// A subclass may change what any operator does.
bool is_subclass(nb::handle tensor) {
  return !tensor.type().is(imports.tensor) && !tensor.type().is(imports.parameter);
}

bool has_memory(nb::handle tensor) {
  return nb::getattr(tensor, key("is_cpu")).is(Py_True) ||
         nb::getattr(tensor, key("is_cuda")).is(Py_True);
}

bool is_number(nb::handle value, nb::handle kind) {
  return !PyBool_Check(value.ptr()) && nb::isinstance(value, kind);
}

std::string shown(nb::handle value) {
  if (is_tensor(value)) return "a tensor";
  return nb::cast<std::string>(nb::module_::import_("reprlib").attr("repr")(value));
}

// malloc maps a block of this size anew each time, and faulting it in 4 KiB at a time takes longer
// than any operation takes to fill it.
void ask_for_huge_pages(void* data, std::int64_t bytes) {
  constexpr std::int64_t kHugePage = 2 << 20;
  if (bytes < 16 * kHugePage) return;
  const std::int64_t skipped = -reinterpret_cast<std::intptr_t>(data) & (kHugePage - 1);
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) & -kHugePage, MADV_HUGEPAGE);
}

}  // namespace

void import_argument_types() {
  const auto keep = [](nb::object object) { return object.release(); };
  const nb::module_ torch = nb::module_::import_("torch");
  const nb::module_ numbers = nb::module_::import_("numbers");
  // What torch.compile's own code allocates with, at a third of the cost of torch.empty.
  nb::object empty = torch.attr("_C");
  for (const char* name : {"_dynamo", "guards", "_empty_strided_cpu"}) {
    empty = nb::getattr(empty, name, nb::none());
  }
  imports = {.tensor = keep(torch.attr("Tensor")),
             .parameter = keep(torch.attr("nn").attr("Parameter")),
             .strided = keep(torch.attr("strided")),
             .symbolic_int = keep(torch.attr("SymInt")),
             .integral = keep(numbers.attr("Integral")),
             .real = keep(numbers.attr("Real")),
             .increment_version = keep(torch.attr("_C").attr("_increment_version")),
             .empty_on_cpu = keep(empty)};
}

nb::handle Arguments::operator[](const char* name) const {
  PyObject* value = PyDict_GetItemWithError(named_.ptr(), key(name).ptr());
  return value != nullptr ? value : Py_None;
}

bool Arguments::flag(const char* name) const {
  const nb::handle value = (*this)[name];
  if (!PyBool_Check(value.ptr())) refuse_type(name, value, "True or False");
  return value.is(Py_True);
}

std::int64_t Arguments::integer(const char* name, const char* expected) const {
  const nb::handle value = (*this)[name];
  if (!PyLong_CheckExact(value.ptr()) && !is_number(value, imports.integral)) {
    if (will_run() || !nb::isinstance(value, imports.symbolic_int))
      refuse_type(name, value, expected);
    return 0;
  }
  std::int64_t number = 0;
  if (nb::try_cast(value, number)) return number;
  refuse(name, formatted("is {}; expected an int that fits 64 bits", shown(value)));
}

std::optional<std::int64_t> Arguments::optional_integer(const char* name) const {
  if ((*this)[name].is_none()) return std::nullopt;
  return integer(name, "an int or None");
}

float Arguments::real(const char* name, const char* expected) const {
  const nb::handle value = (*this)[name];
  const bool is_usual = PyFloat_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr());
  if (!is_usual && !is_number(value, imports.real)) refuse_type(name, value, expected);
  double number = 0;
  if (nb::try_cast(value, number)) return static_cast<float>(number);
  refuse(name, formatted("is {}; expected a number that fits a float", shown(value)));
}

int Arguments::index_of_word(const char* name,
                             std::initializer_list<std::string_view> words) const {
  std::string_view word;
  if (!nb::try_cast((*this)[name], word)) refuse_type(name, (*this)[name], "a str");
  const auto* found = std::ranges::find(words, word);
  if (found != words.end()) return static_cast<int>(found - words.begin());
  refuse(name, formatted("is '{}'; expected one of '{}'", word, fmt::join(words, "', '")));
}

TensorView Arguments::tensor(const char* name, nb::handle value, Use use) {
  if (!is_tensor(value)) refuse_type(name, value, "a tensor");
  check_no_gradient(name, value);
  if (mode_ == Mode::kEager && is_subclass(value)) mode_ = Mode::kCheck;
  if (!will_run()) return {};
  std::optional<Place> place = find_place(value);
  if (mode_ == Mode::kEager && !place && !has_memory(value)) {
    mode_ = Mode::kCheck;
    return {};
  }

  if (!place && !nb::getattr(value, key("layout")).is(imports.strided)) {
    refuse(name, formatted("has layout {}; expected torch.strided", shown(value.attr("layout"))));
  }
  const nb::object torch_dtype = value.attr(key("dtype"));
  const std::optional<DType> dtype = find_dtype(torch_dtype);
  if (!dtype) {
    refuse(name, formatted("has dtype {}; expected a standard integer or floating dtype",
                           shown(torch_dtype)));
  }
  if ((place ? std::ssize(place->shape) : nb::cast<int>(value.attr(key("ndim")))) >
      Dims::kMaxRank) {
    const nb::str shape(nb::list(value.attr("shape")));
    refuse(name, formatted("has shape {}; expected 3 dimensions or fewer", shape.c_str()));
  }
  if (is_lazy_view(value, *dtype)) {
    if (use == Use::kWritten)
      refuse(name, "is a lazily negated or conjugated view; expected a plain tensor");
    const nb::object& copy =
        copies_.emplace_back(value.attr("resolve_conj")().attr("resolve_neg")());
    value = copy;
    place = find_place(copy);
  }
  const TensorView view = view_of(value, *dtype, place);
  if (!first_) std::tie(first_, device_) = std::pair(value, view.device);
  if (operands_.empty()) operands_.reserve(kUsualOperands);
  if (view.data != nullptr) operands_.push_back({name, view, use});
  if (use == Use::kWritten) written_.push_back(value);
  return view;
}

void Arguments::check_no_gradient(const char* name, nb::handle tensor) const {
  if (!aoti_torch_grad_mode_is_enabled() || nb::getattr(tensor, key("requires_grad")).is(Py_False))
    return;
  if (nb::module_::import_("moegraph.ops.gradients").attr("comes_from_steps")(tensor).is(Py_True))
    return;
  refuse(name,
         "requires grad, but there is no backward; expected a detached tensor, or a call under "
         "torch.no_grad() or torch.inference_mode()");
}

std::optional<TensorView> Arguments::optional_input(const char* name) {
  if ((*this)[name].is_none()) return std::nullopt;
  return input(name);
}

ScalarOrTensor<std::int64_t> Arguments::integer_or_tensor(const char* name) {
  if (is_tensor((*this)[name])) return input(name);
  return integer(name, "an int or a tensor");
}

ScalarOrTensor<float> Arguments::real_or_tensor(const char* name) {
  const nb::handle value = (*this)[name];
  if (PyFloat_CheckExact(value.ptr())) return static_cast<float>(PyFloat_AS_DOUBLE(value.ptr()));
  if (is_tensor(value)) return tensor(name, value, Use::kRead);
  return real(name, "a float or a tensor");
}

nb::handle Arguments::tuple(const char* name, nb::handle value, nb::handle kind) const {
  if (nb::isinstance(value, kind)) return value;
  refuse_type(name, value, "a moegraph." + nb::cast<std::string>(kind.attr("__name__")));
}

std::pair<nb::object, TensorView> Arguments::output(const char* name, nb::handle given, DType dtype,
                                                    const Dims& shape) {
  if (!given.is_none()) return {nb::borrow(given), tensor(name, given, Use::kWritten)};
  if (!will_run()) return {nb::none(), {}};
  TensorView view = TensorView::contiguous(nullptr, dtype, shape, device_);
  nb::object made =
      device_.is_cuda() || imports.empty_on_cpu.is_none() || view.numel() == 0
          ? first_.attr(key("new_empty"))(to_python(shape), nb::arg("dtype") = to_python(dtype))
          : imports.empty_on_cpu(to_python(shape), to_python(view.strides), to_python(dtype));
  view.data = PyLong_AsVoidPtr(made.attr(key("data_ptr"))().ptr());
  if (!device_.is_cuda()) ask_for_huge_pages(view.data, view.numel() * size_of(dtype));
  if (mode_ == Mode::kRecord) {
    kept_.push_back(made);
    workspace_bytes_ += view.numel() * size_of(dtype);
  }
  return {std::move(made), view};
}

// A copy of an input would go stale. A large workspace would be held for each layer and bucket,
// and comes with work beside which reading the arguments does not count.
nb::object Arguments::recording() {
  constexpr std::int64_t kMostWorkspaceBytes = 64 << 10;
  if (!copies_.empty() || workspace_bytes_ > kMostWorkspaceBytes) return nb::none();
  kept_.push_back(nb::borrow(named_));
  return nb::cast(Launches{std::move(launches_), std::move(kept_)});
}

// Autograd and breaks both need to know.
void Arguments::note_writes() const {
  if (!written_.empty()) imports.increment_version(written_);
}

void Arguments::refuse_type(const char* name, nb::handle value, std::string_view expected) const {
  const auto kind = nb::cast<std::string>(value.type().attr("__name__"));
  throw nb::type_error(formatted("moegraph.{}: {} is {} ({}); expected {}", operation_, name,
                                 shown(value), kind, expected)
                           .c_str());
}

void Arguments::refuse(const char* name, std::string_view problem) const {
  detail::Checker(operation_, Device::cpu()).fail("{} {}", name, problem);
}

}  // namespace moegraph::python
