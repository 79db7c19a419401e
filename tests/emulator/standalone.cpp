// What the C++ tests need beside the emulator, since they link nothing of CUDA's.

#include <cuda_runtime_api.h>

#include <limits>

#include "emulator/thread.h"
#include "hardware.h"
#include "machine.h"

namespace emulator = moegraph::emulator;

const emulator::Hardware& emulator::hardware() {
  constexpr std::size_t kUnlimited = std::numeric_limits<std::size_t>::max();
  static const auto* const fixed = new Hardware{.devices = {{90}, {80}},
                                                .driver_version = 12080,
                                                .memory_bytes = std::size_t{16} << 30,
                                                .poisoned_bytes = kUnlimited,
                                                .queue_depth = kUnlimited};
  return *fixed;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return emulator::Machine::call([&](emulator::Machine&) {
    if (!emulator::exists(device)) return cudaErrorInvalidDevice;
    const emulator::DeviceModel& model = emulator::hardware().devices[device];
    if (attr == cudaDevAttrMultiProcessorCount) {
      *value = model.multiprocessors();
    } else if (attr == cudaDevAttrMaxSharedMemoryPerBlockOptin) {
      *value = model.most_shared_bytes();
    } else {
      emulator::fault("this device attribute is not emulated");
    }
    return cudaSuccess;
  });
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
#define MOEGRAPH_NAME(code) \
  case code:                \
    return #code
    MOEGRAPH_NAME(cudaSuccess);
    MOEGRAPH_NAME(cudaErrorAssert);
    MOEGRAPH_NAME(cudaErrorCapturedEvent);
    MOEGRAPH_NAME(cudaErrorIllegalState);
    MOEGRAPH_NAME(cudaErrorInvalidClusterSize);
    MOEGRAPH_NAME(cudaErrorInvalidConfiguration);
    MOEGRAPH_NAME(cudaErrorInvalidDevice);
    MOEGRAPH_NAME(cudaErrorInvalidResourceHandle);
    MOEGRAPH_NAME(cudaErrorInvalidValue);
    MOEGRAPH_NAME(cudaErrorMemoryAllocation);
    MOEGRAPH_NAME(cudaErrorNotReady);
    MOEGRAPH_NAME(cudaErrorNotSupported);
    MOEGRAPH_NAME(cudaErrorStreamCaptureImplicit);
    MOEGRAPH_NAME(cudaErrorStreamCaptureInvalidated);
    MOEGRAPH_NAME(cudaErrorStreamCaptureIsolation);
    MOEGRAPH_NAME(cudaErrorStreamCaptureMerge);
    MOEGRAPH_NAME(cudaErrorStreamCaptureUnjoined);
    MOEGRAPH_NAME(cudaErrorStreamCaptureUnmatched);
    MOEGRAPH_NAME(cudaErrorStreamCaptureUnsupported);
    MOEGRAPH_NAME(cudaErrorStreamCaptureWrongThread);
#undef MOEGRAPH_NAME
    default:
      return "an error that the emulator never returns";
  }
}
