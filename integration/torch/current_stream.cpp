#include "current_stream.h"

#include <torch/csrc/stable/ops.h>

#include "torch_cuda.h"

namespace moegraph::python {
namespace {

class TorchThreads final : public Threads {
 public:
  int count() const override { return static_cast<int>(torch::stable::get_num_threads()); }

  void parallel_for(std::int64_t size, std::int64_t grain_size, const Task& task) const override {
    torch::stable::parallel_for(0, size, grain_size, task);
  }
};

using GetCudaStream = AOTITorchError(std::int32_t device_index, void** stream);

}  // namespace

const detail::TeamThreads& torch_threads() {
  static const TorchThreads pool;
  static const detail::TeamThreads threads(pool);
  return threads;
}

Stream current_stream(Device device) {
  if (device.is_cuda()) {
    static GetCudaStream* const get_cuda_stream =
        torch_cuda_function<GetCudaStream>("aoti_torch_get_current_cuda_stream");
    void* stream = nullptr;
    if (get_cuda_stream(device.index, &stream) != AOTI_TORCH_SUCCESS) {
      throw CudaError("moegraph: torch has no current stream on " + to_string(device));
    }
    return {device.index, static_cast<CUstream_st*>(stream)};
  }
  static thread_local HostStream host(torch_threads());
  return host;
}

}  // namespace moegraph::python
