#include "support/rig.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "moegraph/detail/float16.h"
#include "support/cuda_calls.h"

namespace moegraph::test {

using detail::from_float;
using detail::kWithCuda;
using detail::to_float;
using detail::with_float_type;

Rig::Rig(Device device, int cpu_threads)
    : device_(device), threads_(cpu_threads), host_stream_(threads_) {}

Stream Rig::stream() {
  if constexpr (kWithCuda) {
    if (device_.is_cuda()) {
      if (!cuda_stream_) cuda_stream_ = create_cuda_stream(device_.index);
      return {device_.index, cuda_stream_.get()};
    }
  }
  return host_stream_;
}

void Rig::synchronize() {
  if constexpr (kWithCuda) {
    if (device_.is_cuda()) synchronize_cuda(stream());
  }
}

Tensor Rig::poisoned(DType dtype, const Dims& shape) {
  return upload(std::vector(shape.product() * size_of(dtype), kPoison), shape, dtype);
}

Tensor Rig::upload_floats(const std::vector<float>& values, const Dims& shape, DType dtype) {
  if (dtype == DType::kFloat32) return upload(values, shape);
  return with_float_type(dtype, [&]<class T>(T) {
    std::vector<T> converted(values.size());
    std::ranges::transform(values, converted.begin(), from_float<T>);
    return upload(converted, shape, dtype);
  });
}

std::vector<float> Rig::download_floats(const TensorView& view) {
  return with_float_type(view.dtype, [&]<class T>(T) {
    std::vector<float> values;
    for (const T value : download<T>(view)) values.push_back(to_float(value));
    return values;
  });
}

void Rig::download_bytes(const TensorView& view, std::span<std::byte> target) {
  if (view.numel() == 0) return;
  if (view.is_contiguous()) {
    moegraph::download(view, target, stream());
    return;
  }
  std::int64_t extent = 1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    extent += (view.shape[axis] - 1) * view.strides[axis];
  }
  const std::int64_t width = size_of(view.dtype);
  std::vector<std::byte> all(extent * width);
  moegraph::download(TensorView::contiguous(view.data, view.dtype, {extent}, view.device), all,
                     stream());
  for (std::int64_t element = 0; element < view.numel(); ++element) {
    std::int64_t offset = 0;
    std::int64_t rest = element;
    for (int axis = view.rank() - 1; axis >= 0; --axis) {
      offset += rest % view.shape[axis] * view.strides[axis];
      rest /= view.shape[axis];
    }
    std::memcpy(&target[element * width], &all[offset * width], width);
  }
}

std::function<void()> Rig::record(const std::function<void()>& work) {
  if constexpr (kWithCuda) {
    if (device_.is_cuda()) return record_cuda(stream(), work);
  }
  host_stream_.begin_recording();
  try {
    work();
  } catch (...) {
    host_stream_.end_recording();
    throw;
  }
  return [launches = host_stream_.end_recording()] {
    for (const auto& launch : launches) launch();
  };
}

std::vector<float> rounded_to(DType dtype, std::vector<float> values) {
  with_float_type(dtype, [&]<class T>(T) {
    for (float& value : values) value = to_float(from_float<T>(value));
  });
  return values;
}

Tensor restrided(Tensor base, const Dims& shape, const Dims& strides, std::int64_t offset) {
  base.data = static_cast<std::byte*>(base.data) + offset * size_of(base.dtype);
  base.shape = shape;
  base.strides = strides;
  return base;
}

}  // namespace moegraph::test
