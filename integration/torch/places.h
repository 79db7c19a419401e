#pragma once

// The address and layout of torch's Python tensors.

#include <optional>
#include <span>
#include <vector>

#include "moegraph/tensor.h"
#include "references.h"

namespace moegraph::python {

// Where a tensor lies, read fast enough to check a whole model before every replay. Valid until
// Python runs again.
struct Place {
  void* data = nullptr;
  Device device;
  std::int64_t dtype = 0;  // a code that is good only for comparing
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;
};

// By its true type. `isinstance` would also take a proxy, whose memory is no tensor's.
bool is_tensor(nb::handle value);

// Through DLPack's C interface, which makes no Python object. Nothing if this torch lacks it or it
// cannot describe the tensor: then read the attributes.
std::optional<Place> find_place(nb::handle tensor);

// Numbers that differ if its address, dtype, shape or strides do.
void append_place(nb::handle tensor, std::vector<std::int64_t>& words);

// Whether `append_place` would give these words.
bool is_at(nb::handle tensor, std::span<const std::int64_t> words);

}  // namespace moegraph::python
