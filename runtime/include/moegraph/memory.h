#pragma once

#include <cstddef>
#include <span>

#include "moegraph/stream.h"
#include "moegraph/tensor.h"

namespace moegraph {

// Contiguous and uninitialised. On a GPU, neither this nor the release may happen during capture.
Tensor allocate(Device device, DType dtype, const Dims& shape);

// Copies between pageable host memory and a contiguous tensor of as many bytes, in stream order.
// The host memory is free to use on return. Neither can be captured.
void upload(std::span<const std::byte> source, const TensorView& target, Stream stream);
void download(const TensorView& source, std::span<std::byte> target, Stream stream);

}  // namespace moegraph
