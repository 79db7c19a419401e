#pragma once

#include <cuda_runtime.h>

#include "moegraph/detail/gpu.h"
#include "moegraph/detail/nvtx.h"

namespace moegraph::detail {

// Throws CudaError, and clears the runtime's record of the error so that no later call reports it.
void check_cuda(cudaError_t status, const char* what);

// Makes a device current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_ = 0;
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
