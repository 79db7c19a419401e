// Devices, errors and launches.

#include <cuda_runtime.h>

#include <limits>
#include <span>
#include <utility>

#include "machine.h"
#include "scheduler.h"

namespace moegraph::emulator {
namespace {

constexpr unsigned kMaxThreads = 1024;

bool exists(int device) { return device >= 0 && device < std::ssize(kDevices); }

unsigned cluster_size_of(const cudaLaunchConfig_t& config) {
  unsigned size = 1;
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    const auto& dim = attribute.val.clusterDim;
    if (attribute.id != cudaLaunchAttributeClusterDimension || dim.y != 1 || dim.z != 1) {
      fault("the only launch attribute emulated is a one-dimensional cluster");
    }
    size = dim.x;
  }
  return size;
}

cudaError_t check_limits(const cudaLaunchConfig_t& config, const DeviceModel& device) {
  const unsigned blocks = config.gridDim.x;
  const unsigned threads = config.blockDim.x;
  if (blocks == 0 || std::cmp_greater(blocks, std::numeric_limits<int>::max()) || threads == 0 ||
      threads > kMaxThreads) {
    return cudaErrorInvalidConfiguration;
  }
  if (config.dynamicSmemBytes > detail::kMaxSharedBytes) return cudaErrorInvalidValue;
  if (config.numAttrs > 0 && !device.has_clusters()) return cudaErrorNotSupported;
  const unsigned cluster = cluster_size_of(config);
  if (cluster == 0 || cluster > detail::kMaxClusterSize || blocks % cluster != 0) {
    return cudaErrorInvalidClusterSize;
  }
  if (threads % kLanes != 0 || config.blockDim.y * config.blockDim.z != 1 ||
      config.gridDim.y * config.gridDim.z != 1) {
    fault("only one-dimensional grids of whole warps are emulated");
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, Kernel kernel) {
  return Machine::call([&](Machine& machine) {
    StreamState* stream = machine.find_stream(config.stream);
    if (stream == nullptr || stream->device != host_thread().device) {
      return cudaErrorInvalidResourceHandle;
    }
    if (const cudaError_t status = check_limits(config, kDevices[stream->device])) return status;
    const detail::LaunchShape shape{config.gridDim.x, static_cast<int>(config.blockDim.x),
                                    static_cast<int>(config.dynamicSmemBytes),
                                    static_cast<int>(cluster_size_of(config))};
    return machine.submit(*stream, [&machine, shape, bound = std::move(kernel)] {
      run_grid(shape, bound);
      machine.check_margins();
      ++machine.grids_run;
    });
  });
}

std::int64_t grids_run() {
  std::int64_t count = 0;
  Machine::call([&](Machine& machine) {
    count = machine.grids_run;
    return cudaSuccess;
  });
  return count;
}

std::int64_t blocking_calls() {
  std::int64_t count = 0;
  Machine::call([&](Machine& machine) {
    count = machine.blocking_calls;
    return cudaSuccess;
  });
  return count;
}

}  // namespace moegraph::emulator

using moegraph::emulator::exists;
using moegraph::emulator::host_thread;
using moegraph::emulator::kDevices;
using moegraph::emulator::Machine;

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices.size();
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {  // NOLINT(readability-identifier-naming)
  *driverVersion = 12080;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = host_thread().device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return Machine::call([&](Machine&) {
    if (!exists(device)) return cudaErrorInvalidDevice;
    host_thread().device = device;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return Machine::call([&](Machine&) {
    if (!exists(device)) return cudaErrorInvalidDevice;
    if (attr != cudaDevAttrMultiProcessorCount) {
      moegraph::emulator::fault("this device attribute is not emulated");
    }
    *value = kDevices[device].multiprocessors;
    return cudaSuccess;
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void* /*func*/) {
  *attr = {};
  attr->ptxVersion = attr->binaryVersion = kDevices[host_thread().device].architecture;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(host_thread().last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
#define MOEGRAPH_NAME(code) \
  case code:                \
    return #code
    MOEGRAPH_NAME(cudaSuccess);
    MOEGRAPH_NAME(cudaErrorIllegalState);
    MOEGRAPH_NAME(cudaErrorInvalidClusterSize);
    MOEGRAPH_NAME(cudaErrorInvalidConfiguration);
    MOEGRAPH_NAME(cudaErrorInvalidDevice);
    MOEGRAPH_NAME(cudaErrorInvalidResourceHandle);
    MOEGRAPH_NAME(cudaErrorInvalidValue);
    MOEGRAPH_NAME(cudaErrorMemoryAllocation);
    MOEGRAPH_NAME(cudaErrorNotSupported);
    MOEGRAPH_NAME(cudaErrorStreamCaptureImplicit);
    MOEGRAPH_NAME(cudaErrorStreamCaptureInvalidated);
    MOEGRAPH_NAME(cudaErrorStreamCaptureIsolation);
    MOEGRAPH_NAME(cudaErrorStreamCaptureUnjoined);
    MOEGRAPH_NAME(cudaErrorStreamCaptureUnsupported);
    MOEGRAPH_NAME(cudaErrorStreamCaptureWrongThread);
#undef MOEGRAPH_NAME
    default:
      return "an error that the emulator never returns";
  }
}
