// Launches of kernels that the emulator runs.

#include <cuda_runtime.h>

#include <limits>
#include <span>
#include <utility>

#include "hardware.h"
#include "machine.h"
#include "scheduler.h"

namespace moegraph::emulator {
namespace {

constexpr unsigned kMaxThreads = 1024;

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

std::int64_t read(const std::function<std::int64_t(const Machine&)>& counter) {
  std::int64_t count = 0;
  Machine::call([&](Machine& machine) {
    count = counter(machine);
    return cudaSuccess;
  });
  return count;
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, Kernel kernel) {
  return Machine::call(config.stream, [&](Machine& machine, StreamState& stream) {
    if (stream.device != host_thread().device) return cudaErrorInvalidResourceHandle;
    const DeviceModel& device = hardware().devices[stream.device];
    if (const cudaError_t status = check_limits(config, device)) return status;
    const detail::LaunchShape shape{config.gridDim.x, static_cast<int>(config.blockDim.x),
                                    static_cast<int>(config.dynamicSmemBytes),
                                    static_cast<int>(cluster_size_of(config))};
    return machine.submit(stream, [&machine, shape, bound = std::move(kernel)] {
      run_grid(shape, bound);
      machine.memory.check_margins();
      ++machine.grids_run;
    });
  });
}

std::int64_t grids_run() { return read(&Machine::grids_run); }
std::int64_t blocking_calls() { return read(&Machine::blocking_calls); }

std::int64_t context_uses(int device) {
  return read([&](const Machine& machine) { return machine.context_uses[device]; });
}

}  // namespace moegraph::emulator
