#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace moegraph {

struct Device {
  enum class Kind : std::uint8_t { kCpu, kCuda };

  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::kCuda, index}; }

  constexpr bool is_cuda() const { return kind == Kind::kCuda; }
  bool operator==(const Device&) const = default;
};

// "cpu" or "cuda:0".
std::string to_string(Device device);

// 0 without a GPU, without a driver, or in a build without CUDA.
int cuda_device_count();

// A failed call of the CUDA runtime. Bad arguments are std::invalid_argument instead.
class CudaError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace moegraph
