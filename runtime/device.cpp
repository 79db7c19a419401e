#include "moegraph/device.h"

#include "moegraph/detail/format.h"
#include "moegraph/detail/gpu.h"
#include "moegraph/detail/portable.h"

namespace moegraph {

std::string to_string(Device device) {
  return device.is_cuda() ? detail::formatted("cuda:{}", device.index) : "cpu";
}

int cuda_device_count() {
  if constexpr (detail::kWithCuda) return detail::gpu_count();
  return 0;
}

}  // namespace moegraph
