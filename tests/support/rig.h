#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "moegraph/memory.h"

namespace moegraph::test {

// Every byte of a fresh output. No id, count, status or weight that a kernel writes looks like it.
inline constexpr std::byte kPoison{0xCD};

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, float>) return DType::kFloat32;
  if constexpr (std::is_same_v<T, double>) return DType::kFloat64;
  if constexpr (std::is_same_v<T, std::uint8_t>) return DType::kUInt8;
  if constexpr (std::is_same_v<T, std::int32_t>) return DType::kInt32;
  if constexpr (std::is_same_v<T, std::uint32_t>) return DType::kUInt32;
  if constexpr (std::is_same_v<T, std::int64_t>) return DType::kInt64;
  if constexpr (std::is_same_v<T, std::uint64_t>) return DType::kUInt64;
  throw std::logic_error("name the dtype of this element type");
}

// A device with a stream of its own, and the means to get tensors on and off it.
class Rig {
 public:
  explicit Rig(Device device = Device::cpu(), int cpu_threads = 3);
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;

  Device device() const { return device_; }
  Stream stream();
  void synchronize();

  // Contiguous, and filled with kPoison.
  Tensor poisoned(DType dtype, const Dims& shape);

  // The bytes are taken as they are, so uint8_t serves for bool and uint16_t for the 16-bit floats.
  template <class T>
  Tensor upload(const std::vector<T>& values, const Dims& shape, DType dtype = dtype_of<T>()) {
    Tensor tensor = allocate(device_, dtype, shape);
    overwrite(tensor, values);
    return tensor;
  }
  template <class T>
  Tensor upload(const std::vector<T>& values) {
    return upload(values, {std::ssize(values)});
  }
  template <class T>
  void overwrite(const TensorView& contiguous, const std::vector<T>& values) {
    moegraph::upload(std::as_bytes(std::span(values)), contiguous, stream());
  }

  // The elements of a view of any non-negative strides, in row-major order.
  template <class T>
  std::vector<T> download(const TensorView& view) {
    std::vector<T> values(view.numel() * size_of(view.dtype) / sizeof(T));
    download_bytes(view, std::as_writable_bytes(std::span(values)));
    return values;
  }

  // These convert between float and a tensor of float32, float16 or bfloat16.
  Tensor upload_floats(const std::vector<float>& values, const Dims& shape, DType dtype);
  std::vector<float> download_floats(const TensorView& view);

  // Captures what `work` submits to stream() and runs none of it. The result replays it.
  std::function<void()> record(const std::function<void()>& work);

 private:
  void download_bytes(const TensorView& view, std::span<std::byte> target);

  Device device_;
  OpenMpThreads threads_;
  HostStream host_stream_;
  std::shared_ptr<CUstream_st> cuda_stream_;
};

// What a tensor of `dtype` holds once it is given `values`.
std::vector<float> rounded_to(DType dtype, std::vector<float> values);

// Another view of the same memory. `offset` and `strides` count elements.
Tensor restrided(Tensor base, const Dims& shape, const Dims& strides, std::int64_t offset = 0);

}  // namespace moegraph::test
