#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

namespace moegraph::emulator {

// A kernel with its parameters bound. Every thread of the grid calls it.
using Kernel = std::function<void()>;

cudaError_t launch(const cudaLaunchConfig_t& config, Kernel kernel);

// How many grids have run, in streams or in graphs.
std::int64_t grids_run();

// How many calls have allocated, freed, or waited for a device.
std::int64_t blocking_calls();

}  // namespace moegraph::emulator
