// Devices, their contexts, and errors.

#include <cuda.h>

#include <array>
#include <utility>
#include <vector>

#include "hardware.h"
#include "machine.h"

using moegraph::emulator::exists;
using moegraph::emulator::hardware;
using moegraph::emulator::host_thread;
using moegraph::emulator::Machine;
using moegraph::emulator::StreamState;

// NOLINTBEGIN(readability-identifier-naming): types and parameters are named as CUDA declares them

struct CUctx_st {
  int device;
};

namespace {

// Of the devices that were current before each cuCtxPushCurrent. It has no destructor, since static
// objects free their memory after a thread's own are destroyed.
thread_local std::array<int, 16> pushed;
thread_local std::size_t pushes = 0;

}  // namespace

cudaError_t cudaGetLastError() { return std::exchange(host_thread().last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return host_thread().last_error; }

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = hardware().driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(hardware().devices.size());
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = host_thread().device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return Machine::call([&](Machine& machine) {
    if (!exists(device)) return cudaErrorInvalidDevice;
    machine.use_context(device);
    host_thread().device = device;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return Machine::call([](Machine& machine) {
    const int device = host_thread().device;
    machine.use_context(device);
    cudaError_t status = machine.permit_unsafe_call();
    for (const StreamState& stream : machine.streams) {  // whatever a capture's thread and mode
      if (!stream.capture || stream.device != device) continue;
      status = stream.capture->invalidate(cudaErrorStreamCaptureUnsupported);
    }
    return status != cudaSuccess ? status : machine.wait(machine.queued_on(device));
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void* /*func*/) {
  const int architecture = hardware().devices[host_thread().device].architecture;
  *attr = {.maxThreadsPerBlock = 1024,
           .numRegs = 32,
           .ptxVersion = architecture,
           .binaryVersion = architecture};
  return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return exists(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  static auto* const contexts = new std::vector<CUctx_st>(hardware().devices.size());
  return static_cast<CUresult>(Machine::call([&](Machine& machine) {
    machine.use_context(dev);
    (*contexts)[dev].device = dev;
    *pctx = &(*contexts)[dev];
    return cudaSuccess;
  }));
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  pushed.at(pushes++) = std::exchange(host_thread().device, ctx->device);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* /*pctx*/) {
  host_thread().device = pushed.at(--pushes);
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-identifier-naming)
