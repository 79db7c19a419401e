#pragma once

// Between torch's Python tensors and ours. The stable ABI cannot unwrap a Python object, so this
// asks DLPack or else reads its attributes, and makes the object itself the tensor's owner.

#include <optional>
#include <span>
#include <vector>

#include "moegraph/frame.h"
#include "places.h"
#include "references.h"

namespace moegraph::python {

Device to_device(nb::handle device);
std::optional<DType> find_dtype(nb::handle dtype);

// Whether torch negates or conjugates its elements as they are read: its bytes are not its values.
bool is_lazy_view(nb::handle tensor, DType dtype);
TensorView view_of(nb::handle tensor, DType dtype, const std::optional<Place>& place);
Tensor to_tensor(nb::handle tensor, References& references);

// Each item is a tensor, or (tensor, whole, pad value).
std::vector<Value> to_values(nb::handle items, References& references);

nb::handle to_python(DType dtype);
nb::tuple to_python(std::span<const std::int64_t> sizes);

// The objects that the tensors came from, with all their rows.
nb::object to_python(const Tensor& tensor);
nb::list to_python(std::span<const Tensor> tensors);

// A new object for just the rows that `tensor` has.
nb::object view_in_python(const Tensor& tensor);

}  // namespace moegraph::python
