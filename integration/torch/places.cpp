#include "places.h"

// DLPack is a stable ABI of its own, but torch hides its copy of the header from stable builds.
#undef TORCH_TARGET_VERSION
#include <ATen/dlpack.h>

#include <algorithm>

#include "bindings.h"

namespace moegraph::python {
namespace {

nb::handle tensor_type;  // borrowed from the torch module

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

void bind_places(nb::module_& module) {
  tensor_type = nb::module_::import_("torch").attr("Tensor");
  find_exchange_interface();
  module.def("places", &places);
}

}  // namespace moegraph::python
