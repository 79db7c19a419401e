// The ways in which torch launches its kernels, through the runtime or the driver.

#include "launches.h"

#include <cuda.h>

#include <cstdint>
#include <utility>
#include <vector>

using moegraph::emulator::host_thread;
using moegraph::emulator::Machine;
using moegraph::emulator::StreamState;
using moegraph::standin::launch_foreign;

namespace {

thread_local std::vector<cudaLaunchConfig_t> configurations;  // of <<<...>>>

std::uint64_t volume(dim3 size) { return std::uint64_t{size.x} * size.y * size.z; }

}  // namespace

cudaError_t moegraph::standin::launch_foreign(cudaStream_t stream, emulator::Work side_effect) {
  return Machine::call(stream, [&](Machine& machine, StreamState& state) {
    emulator::Operator* op = host_thread().op.get();
    if (op == nullptr) return emulator::not_covered("a launch outside torch's CUDA operators");
    if (state.device != host_thread().device) return cudaErrorInvalidResourceHandle;
    op->superseded = true;
    op->stream = stream;
    return machine.submit(state, std::move(side_effect));
  });
}

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): CUDA's own functions

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  const std::uint64_t threads = volume(config->blockDim);
  if (volume(config->gridDim) == 0 || threads == 0 || threads > 1024) {
    return host_thread().last_error = cudaErrorInvalidConfiguration;
  }
  return launch_foreign(config->stream);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* numBlocks, const void*, int,
                                                                   size_t, unsigned) {
  *numBlocks = 2;
  return cudaSuccess;
}

// What nvcc makes of <<<...>>>.
extern "C" {

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configurations.push_back({grid, block, shared, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  const cudaLaunchConfig_t config = configurations.back();
  configurations.pop_back();
  *grid = config.gridDim;
  *block = config.blockDim;
  *shared = config.dynamicSmemBytes;
  *stream = config.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  const cudaLaunchConfig_t config{grid, block, shared, stream};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

}  // extern "C"

// For the kernels that torch compiles at run time.

CUresult cuModuleLoadData(CUmodule*, const void*) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule, const char*) {
  *hfunc = reinterpret_cast<CUfunction>(hfunc);  // anything but null
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream hStream, void**, void**) {
  return static_cast<CUresult>(launch_foreign(hStream));
}

// For CUTLASS on sm_90.
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)
