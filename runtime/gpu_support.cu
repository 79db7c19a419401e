#include <string>

#include "moegraph/detail/gpu_support.h"
#include "moegraph/detail/launch.cuh"

namespace moegraph::detail {
namespace {

std::string version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string remedy_for_architecture(const GpuSupport& support) {
  std::string built;
  for (const int architecture : support.architectures) {
    built += " sm_" + std::to_string(architecture);
  }
  return "This GPU is not among those that the kernels were built for:" + built +
         ". From sm_80 on, install moegraph again with CUDAARCHS=native; below that, use the CPU.";
}

// Empty unless the error means that this machine cannot run the kernels at all.
std::string remedy(cudaError_t status) {
  const GpuSupport support = gpu_support();
  const std::string driver = "an NVIDIA driver for CUDA " + version_name(support.toolkit_version) +
                             " or later, or use the CPU.";
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorUnsupportedPtxVersion:
      if (support.driver_version == 0) return "There is no driver: install " + driver;
      return "The driver runs CUDA " + version_name(support.driver_version) + ": install " + driver;
    case cudaErrorSystemDriverMismatch:
      return "The driver's library and its kernel module differ in version: restart the machine.";
    case cudaErrorNoDevice:
      return "The driver shows no GPU: check CUDA_VISIBLE_DEVICES, and that a container is given "
             "the GPUs.";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return remedy_for_architecture(support);
    default:
      return "";
  }
}

}  // namespace

GpuSupport gpu_support() {
  GpuSupport support{.toolkit_version = CUDART_VERSION};
  cudaDriverGetVersion(&support.driver_version);
  for (const int architecture : {__CUDA_ARCH_LIST__}) {
    support.architectures.push_back(architecture / 10);
  }
  return support;
}

void require_gpu(int device) { gpu_traits(device); }

void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  std::string message = std::string("moegraph: ") + what + " failed: " + cudaGetErrorString(status);
  if (const std::string advice = remedy(status); !advice.empty()) message += ". " + advice;
  cudaGetLastError();
  throw CudaError(message);
}

}  // namespace moegraph::detail
