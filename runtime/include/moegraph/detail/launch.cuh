#pragma once

#include <cuda_runtime.h>

#include <new>

#include "moegraph/detail/gpu.h"
#include "moegraph/detail/nvtx.h"

namespace moegraph::detail {

// Throws CudaError, and clears the runtime's record of the error so that no later call reports it.
void check_cuda(cudaError_t status, const char* what);

// Makes a device current for a scope, and creates no context on any other.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  // For a destructor: at exit the runtime may be gone already, and then this does nothing.
  DeviceGuard(int device, std::nothrow_t /*tag*/) noexcept;
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  cudaError_t enter(int device);

  bool has_switched_ = false;
};

// Every kernel is launched here. It takes one struct by value, which is what a graph records.
template <class Params>
void launch(const char* name, void (*kernel)(Params), const LaunchShape& shape, Stream stream,
            const Params& params) {
  static_assert(sizeof(Params) <= 4096, "past the kernel parameter limit of older drivers");
  const NvtxRange range(name);
  const DeviceGuard guard(stream.device().index);

  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim.x = static_cast<unsigned>(shape.cluster_size);
  cluster.val.clusterDim.y = 1;
  cluster.val.clusterDim.z = 1;

  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(static_cast<unsigned>(shape.threads));
  config.dynamicSmemBytes = static_cast<std::size_t>(shape.shared_bytes);
  config.stream = stream.cuda();
  config.attrs = &cluster;
  config.numAttrs = shape.cluster_size > 1 ? 1 : 0;
  check_cuda(cudaLaunchKernelEx(&config, kernel, params), name);
}

}  // namespace moegraph::detail
