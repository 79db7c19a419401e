#include "tensors.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <string>

#include "bindings.h"
#include "moegraph/detail/format.h"

namespace moegraph::python {
namespace {

// Borrowed from the torch module.
std::array<nb::handle, static_cast<std::size_t>(DType::kComplex128) + 1> dtypes;

std::string message(std::string_view subject, nb::handle received, std::string_view expected) {
  return detail::formatted("moegraph.graphed: {} is {}; expected {}", subject,
                           nb::repr(received).c_str(), expected);
}

Dims to_dims(nb::handle sizes) {
  Dims dims;
  for (const nb::handle size : nb::borrow<nb::tuple>(sizes)) {
    dims.push_back(nb::cast<std::int64_t>(size));
  }
  return dims;
}

PadValue to_pad(nb::handle value) {
  std::int64_t integer = 0;
  double real = 0;
  if (PyBool_Check(value.ptr())) return std::int64_t{value.is(Py_True) ? 1 : 0};
  if (PyIndex_Check(value.ptr()) == 0) {
    if (nb::try_cast(value, real)) return real;
    throw nb::type_error(message("a pad value", value, "an int or a float").c_str());
  }
  if (nb::try_cast(value, integer)) return integer;
  throw nb::value_error(message("a pad value", value, "an int within int64, or a float").c_str());
}

}  // namespace

Device to_device(nb::handle device) {
  const nb::object type = device.attr("type");
  const auto kind = nb::cast<std::string_view>(type);
  if (kind == "cpu") return Device::cpu();
  int index = 0;
  if (kind == "cuda" && nb::try_cast(device.attr("index"), index)) return Device::cuda(index);
  throw nb::value_error(message("a device", device, "cpu, or cuda with an index").c_str());
}

std::optional<DType> find_dtype(nb::handle dtype) {
  const auto* found =
      std::ranges::find_if(dtypes, [&](nb::handle known) { return known.is(dtype); });
  if (found == dtypes.end()) return std::nullopt;
  return static_cast<DType>(found - dtypes.begin());
}

bool is_lazy_view(nb::handle tensor, DType dtype) {
  return tensor.attr("is_neg")().is(Py_True) ||
         (dtype >= DType::kComplex64 && tensor.attr("is_conj")().is(Py_True));
}

TensorView view_of(nb::handle tensor, DType dtype, const std::optional<Place>& place) {
  if (place) return {place->data, dtype, place->device, Dims(place->shape), Dims(place->strides)};
  return {PyLong_AsVoidPtr(tensor.attr("data_ptr")().ptr()), dtype,
          to_device(tensor.attr("device")), to_dims(tensor.attr("shape")),
          to_dims(tensor.attr("stride")())};
}

Tensor to_tensor(nb::handle tensor, References& references) {
  if (!is_tensor(tensor)) {
    throw nb::type_error(message("a value's type", tensor.type(), "torch.Tensor").c_str());
  }
  const std::optional<DType> dtype = find_dtype(tensor.attr("dtype"));
  if (!dtype) {
    constexpr auto kAccepted =
        "bool, an integer, float8_e4m3fn, float8_e5m2, a wider float, complex64 or complex128";
    throw nb::type_error(message("a tensor's dtype", tensor.attr("dtype"), kAccepted).c_str());
  }
  if (is_lazy_view(tensor, *dtype)) {
    throw nb::value_error(
        "moegraph.graphed: a tensor is a lazily conjugated or negated view; expected the result "
        "of resolve_conj() and resolve_neg()");
  }
  return {view_of(tensor, *dtype, find_place(tensor)), references.hold(tensor)};
}

std::vector<Value> to_values(nb::handle items, References& references) {
  std::vector<Value> values;
  values.reserve(nb::len(items));
  for (const nb::handle item : items) {
    if (nb::isinstance<nb::tuple>(item) && nb::len(item) == 3) {
      const auto fields = nb::borrow<nb::tuple>(item);
      values.push_back(
          {to_tensor(fields[0], references), nb::cast<bool>(fields[1]), to_pad(fields[2])});
    } else {
      values.push_back({to_tensor(item, references)});
    }
  }
  return values;
}

nb::handle to_python(DType dtype) { return dtypes[static_cast<std::size_t>(dtype)]; }

nb::tuple to_python(std::span<const std::int64_t> sizes) {
  nb::tuple_builder tuple(sizes.size());
  for (const std::int64_t size : sizes) tuple.put(size);
  return tuple.commit();
}

nb::object to_python(const Tensor& tensor) {
  return nb::borrow(static_cast<PyObject*>(tensor.owner.get()));
}

nb::object view_in_python(const Tensor& tensor) {
  const nb::object object = to_python(tensor);
  const std::optional<Place> place = find_place(object);
  if (place && std::ranges::equal(place->shape, tensor.shape)) return object.attr("detach")();
  // It parses faster than narrow().
  return object.attr("as_strided")(to_python(tensor.shape), to_python(tensor.strides));
}

nb::list to_python(std::span<const Tensor> tensors) {
  nb::list list;
  for (const Tensor& tensor : tensors) list.append(to_python(tensor));
  return list;
}

void bind_tensors(nb::module_& /*module*/) {
  const nb::module_ torch = nb::module_::import_("torch");
  for (std::size_t i = 0; i < dtypes.size(); ++i) {
    dtypes[i] = torch.attr(std::string(name_of(static_cast<DType>(i))).c_str());
  }
}

}  // namespace moegraph::python
