#include "tensors.h"

// DLPack is a stable ABI of its own, but torch hides its copy of the header from stable builds.
#undef TORCH_TARGET_VERSION
#include <ATen/dlpack.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <string>

#include "bindings.h"
#include "moegraph/detail/format.h"

namespace moegraph::python {
namespace {

// Borrowed from the torch module.
nb::handle tensor_type;
std::array<nb::handle, static_cast<std::size_t>(DType::kComplex128) + 1> dtypes;

// DLTensorFromPyObjectNoSync: 0, or -1 with a Python error.
int (*describe)(void* tensor, DLTensor* out) = nullptr;

void find_exchange_interface() {
#if DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  const char* name = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return;
  const auto* api = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (api->header.version.major == 1) describe = api->dltensor_from_py_object_no_sync;
#endif
}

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

nb::bytes places(const nb::list& tensors) {
  constexpr std::size_t kUsualWords = 8;
  std::vector<std::int64_t> words;
  words.reserve(tensors.size() * kUsualWords);
  for (const nb::handle tensor : tensors) append_place(tensor, words);
  return nb::bytes(words.data(), words.size() * sizeof(std::int64_t));
}

}  // namespace

bool is_tensor(nb::handle value) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr()));
}

std::optional<Place> find_place(nb::handle tensor) {
  if (describe == nullptr || !is_tensor(tensor)) return std::nullopt;
  DLTensor view{};
  if (describe(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const bool is_cuda = view.device.device_type == kDLCUDA;
  if (!is_cuda && view.device.device_type != kDLCPU) return std::nullopt;
  const auto rank = static_cast<std::size_t>(view.ndim);
  return Place{static_cast<std::byte*>(view.data) + view.byte_offset,
               is_cuda ? Device::cuda(view.device.device_id) : Device::cpu(),
               std::int64_t{view.dtype.lanes} << 16 | view.dtype.code << 8 | view.dtype.bits,
               {view.shape, rank},
               {view.strides, rank}};
}

void append_place(nb::handle tensor, std::vector<std::int64_t>& words) {
  if (const std::optional<Place> place = find_place(tensor)) {
    words.insert(words.end(), {reinterpret_cast<std::intptr_t>(place->data), place->dtype,
                               std::ssize(place->shape)});
    words.insert(words.end(), place->shape.begin(), place->shape.end());
    words.insert(words.end(), place->strides.begin(), place->strides.end());
    return;
  }
  words.push_back(nb::cast<std::int64_t>(tensor.attr("data_ptr")()));
  words.push_back(reinterpret_cast<std::intptr_t>(nb::getattr(tensor, "dtype").ptr()));
  for (const nb::object& sizes : {nb::getattr(tensor, "shape"), tensor.attr("stride")()}) {
    words.push_back(static_cast<std::int64_t>(nb::len(sizes)));
    for (const nb::handle size : sizes) words.push_back(nb::cast<std::int64_t>(size));
  }
}

bool is_at(nb::handle tensor, std::span<const std::int64_t> words) {
  const std::optional<Place> place = find_place(tensor);
  if (!place) {
    std::vector<std::int64_t> now;
    append_place(tensor, now);
    return std::ranges::equal(now, words);
  }
  const std::size_t rank = place->shape.size();
  if (words.size() != 3 + 2 * rank) return false;
  bool same = words[0] == reinterpret_cast<std::intptr_t>(place->data) && words[1] == place->dtype;
  for (std::size_t i = 0; i < rank; ++i) {
    same = same && words[3 + i] == place->shape[i] && words[3 + rank + i] == place->strides[i];
  }
  return same;
}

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

void bind_tensors(nb::module_& module) {
  const nb::module_ torch = nb::module_::import_("torch");
  tensor_type = torch.attr("Tensor");
  for (std::size_t i = 0; i < dtypes.size(); ++i) {
    dtypes[i] = torch.attr(std::string(name_of(static_cast<DType>(i))).c_str());
  }
  find_exchange_interface();
  module.def("places", &places);
}

}  // namespace moegraph::python
