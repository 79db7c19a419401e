#pragma once

#include <cstdint>
#include <string>

#include "address_space.h"
#include "emulator/launch.h"
#include "moegraph/detail/gpu.h"

namespace moegraph::emulator {

// Runs a grid to its end, on the calling thread. For one caller at a time.
// A dependent launch brings the `memory` that its threads may not touch before they have waited.
void run_grid(const detail::LaunchShape& shape, const Kernel& kernel, AddressSpace* memory);

// MOEGRAPH_EMULATOR_SEED, or 0.
std::uint64_t schedule_seed();

// The running block and thread, for a fault's message. Empty outside a kernel.
std::string whereabouts();

}  // namespace moegraph::emulator
