// The devices, as the environment chooses them, and what torch asks about them.

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <sstream>
#include <string>

#include "hardware.h"
#include "machine.h"

using moegraph::emulator::exists;
using moegraph::emulator::Hardware;
using moegraph::emulator::hardware;
using moegraph::emulator::host_thread;
using moegraph::emulator::Machine;
using moegraph::emulator::not_covered;
using moegraph::emulator::StreamState;

namespace {

constexpr std::size_t kMiB = 1 << 20;

std::string setting(const char* variable, const char* otherwise) {
  const char* chosen = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return chosen != nullptr ? chosen : otherwise;
}

std::vector<int> numbers(const char* variable, const char* otherwise) {
  const std::string text = setting(variable, otherwise);
  std::istringstream words(text);
  std::vector<int> read;
  for (int number = 0; words >> number;) read.push_back(number);
  if (read.empty() || !words.eof() || std::ranges::min(read) <= 0) {
    std::fprintf(stderr, "%s is \"%s\"; expected a value like %s\n", variable, text.c_str(),
                 otherwise);
    std::_Exit(2);
  }
  return read;
}

Hardware chosen_hardware() {
  Hardware chosen{.driver_version = CUDART_VERSION,
                  .memory_bytes = numbers("STANDIN_MIB", "4096").front() * kMiB,
                  .poisoned_bytes = 8 * kMiB,  // more would make untouched memory resident
                  .queue_depth = setting("CUDA_LAUNCH_BLOCKING", "0") == "1" ? 1U : 4096U};
  for (const int architecture : numbers("STANDIN_GPUS", "90")) {
    chosen.devices.push_back({architecture});
  }
  return chosen;
}

cudaError_t missing_driver_function() { return not_covered("a function of the driver"); }

}  // namespace

const Hardware& moegraph::emulator::hardware() {
  static const auto* const chosen = new Hardware(chosen_hardware());
  return *chosen;
}

// NOLINTBEGIN(readability-identifier-naming): parameters are named as CUDA declares them

// Most figures are an H100's, whatever the architecture.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  if (!exists(device)) return host_thread().last_error = cudaErrorInvalidDevice;
  const auto& model = hardware().devices[device];
  *prop = {.totalGlobalMem = hardware().memory_bytes,
           .sharedMemPerBlock = 48 << 10,
           .regsPerBlock = 1 << 16,
           .warpSize = 32,
           .maxThreadsPerBlock = 1024,
           .maxThreadsDim = {1024, 1024, 64},
           .maxGridSize = {0x7FFFFFFF, 0xFFFF, 0xFFFF},
           .major = model.architecture / 10,
           .minor = model.architecture % 10,
           .multiProcessorCount = model.multiprocessors(),
           .unifiedAddressing = 1,
           .l2CacheSize = 50 << 20,
           .maxThreadsPerMultiProcessor = 2048,
           .sharedMemPerMultiprocessor = 228 << 10,
           .regsPerMultiprocessor = 1 << 16,
           .sharedMemPerBlockOptin = static_cast<std::size_t>(model.most_shared_bytes()),
           .maxBlocksPerMultiProcessor = 32};
  // Reports print this name, so that nobody takes their figures for a GPU's.
  std::snprintf(prop->name, sizeof prop->name, "software stand-in (not a GPU)");
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  cudaDeviceProp is;
  if (const cudaError_t status = cudaGetDeviceProperties(&is, device)) return status;
  const std::map<cudaDeviceAttr, int> known{
      {cudaDevAttrComputeCapabilityMajor, is.major},
      {cudaDevAttrComputeCapabilityMinor, is.minor},
      {cudaDevAttrMultiProcessorCount, is.multiProcessorCount},
      {cudaDevAttrWarpSize, is.warpSize},
      {cudaDevAttrMaxGridDimX, is.maxGridSize[0]},
      {cudaDevAttrMaxThreadsPerBlock, is.maxThreadsPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlock, is.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, is.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, is.sharedMemPerMultiprocessor}};
  *value = known.contains(attr) ? known.at(attr) : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int, int) {
  *canAccessPeer = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  *leastPriority = 0;
  *greatestPriority = -5;
  return cudaSuccess;
}

// Its signature differs in CUDA 12, where the emulator builds too.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus* captureStatus_out,
                                     unsigned long long* id_out, cudaGraph_t* graph_out,
                                     const cudaGraphNode_t** dependencies_out,
                                     const cudaGraphEdgeData**, size_t*) {
  if (graph_out != nullptr || dependencies_out != nullptr) {
    return not_covered("the nodes of a running capture");
  }
  return Machine::call(stream, [&](Machine&, StreamState& state) {
    if (id_out != nullptr && state.capture && !state.has_lost_capture()) {
      *id_out = state.capture->id;
    }
    return cudaStreamIsCapturing(stream, captureStatus_out);
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* driverStatus) {
  *funcPtr = dlsym(RTLD_DEFAULT, symbol);
  // torch insists on finding functions that it may never call.
  if (*funcPtr == nullptr) *funcPtr = reinterpret_cast<void*>(missing_driver_function);
  if (driverStatus != nullptr) *driverStatus = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  return static_cast<CUresult>(
      cudaDeviceGetAttribute(pi, static_cast<cudaDeviceAttr>(attrib), dev));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned* flags, int* active) {
  *flags = 0;
  return static_cast<CUresult>(Machine::call([&](Machine& machine) {
    *active = machine.context_uses[dev] > 0 ? 1 : 0;
    return cudaSuccess;
  }));
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  return cuDevicePrimaryCtxRetain(pctx, host_thread().device);
}

// NOLINTEND(readability-identifier-naming)
