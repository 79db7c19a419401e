#pragma once

// What decides whether the kernels can run on this machine. Only in builds with CUDA.

#include <vector>

namespace moegraph::detail {

struct GpuSupport {
  int driver_version = 0;          // the newest CUDA that it runs, as 13000 for 13.0; 0 if none
  int toolkit_version = 0;         // that the kernels were built with
  std::vector<int> architectures;  // that they were built for, as 90 for sm_90
};

GpuSupport gpu_support();

// Throws a CudaError with the remedy unless the kernels load on this device.
void require_gpu(int device);

}  // namespace moegraph::detail
