#include "moegraph/memory.h"

#include <algorithm>
#include <new>

#include "moegraph/detail/checker.h"
#include "moegraph/detail/gpu.h"
#include "moegraph/detail/portable.h"

namespace moegraph {
namespace {

std::shared_ptr<void> allocate_bytes(Device device, std::size_t bytes) {
  if constexpr (detail::kWithCuda) {
    if (device.is_cuda()) return detail::gpu_allocate(device.index, bytes);
  }
  static constexpr std::align_val_t kCacheLine{64};
  return {operator new(bytes, kCacheLine), [](void* data) { operator delete(data, kCacheLine); }};
}

void check_copy(std::string_view operation, const TensorView& tensor, std::size_t host_bytes,
                Stream stream) {
  const detail::Checker check(operation, stream.device());
  check.on_device("the tensor", tensor);
  if (!tensor.is_contiguous()) {
    check.fail("the tensor has strides {}; expected a contiguous one", to_string(tensor.strides));
  }
  const auto bytes = static_cast<std::size_t>(tensor.numel() * size_of(tensor.dtype));
  if (bytes != host_bytes) {
    check.fail("the host memory has {} bytes; expected the tensor's {}", host_bytes, bytes);
  }
}

}  // namespace

Tensor allocate(Device device, DType dtype, const Dims& shape) {
  const detail::Checker check("allocate", device);
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; })) {
    check.fail("shape is {}; expected no negative size", to_string(shape));
  }
  auto owner = allocate_bytes(device, static_cast<std::size_t>(shape.product() * size_of(dtype)));
  return {TensorView::contiguous(owner.get(), dtype, shape, device), owner};
}

void upload(std::span<const std::byte> source, const TensorView& target, Stream stream) {
  check_copy("upload", target, source.size(), stream);
  if (!stream.device().is_cuda()) {
    std::ranges::copy(source, static_cast<std::byte*>(target.data));
  } else if constexpr (detail::kWithCuda) {
    detail::gpu_upload(source.data(), target.data, source.size(), stream);
  }
}

void download(const TensorView& source, std::span<std::byte> target, Stream stream) {
  check_copy("download", source, target.size(), stream);
  if (!stream.device().is_cuda()) {
    std::copy_n(static_cast<const std::byte*>(source.data), target.size(), target.data());
  } else if constexpr (detail::kWithCuda) {
    detail::gpu_download(source.data, target.data(), target.size(), stream);
  }
}

}  // namespace moegraph
