// Device memory, and copies between it and pageable host memory.

#include <algorithm>
#include <cstring>

#include "machine.h"

using moegraph::emulator::Allocation;
using moegraph::emulator::GuardedMemory;
using moegraph::emulator::host_thread;
using moegraph::emulator::Machine;
using moegraph::emulator::StreamState;

namespace {

constexpr std::size_t kLargestAllocation = std::size_t{16} << 30;
constexpr std::byte kFresh{0xFF};  // NaN as a float of any width, -1 as an integer

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): parameters are named as CUDA declares them

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return Machine::call([&](Machine& machine) {
    if (const cudaError_t status = machine.permit_unsafe_call()) return status;
    if (size > kLargestAllocation) return cudaErrorMemoryAllocation;
    *devPtr = nullptr;
    if (size == 0) return cudaSuccess;
    const GuardedMemory& memory =
        machine.allocations.emplace_back(host_thread().device, size).memory;
    std::ranges::fill(memory.bytes(), kFresh);
    memory.close();
    *devPtr = memory.bytes().data();
    return cudaSuccess;
  });
}

cudaError_t cudaFree(void* devPtr) {
  return Machine::call([&](Machine& machine) {
    if (const cudaError_t status = machine.permit_unsafe_call()) return status;
    if (devPtr == nullptr) return cudaSuccess;
    const auto found = std::ranges::find(machine.allocations, devPtr, [](const Allocation& each) {
      return static_cast<void*>(each.memory.bytes().data());
    });
    if (found == machine.allocations.end()) return cudaErrorInvalidValue;
    machine.drain_device(found->device);
    machine.allocations.erase(found);
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return Machine::call([&](Machine& machine) {
    StreamState* state = machine.find_stream(stream);
    if (state == nullptr) return cudaErrorInvalidResourceHandle;
    if (count == 0) return cudaSuccess;
    const auto lies = [&](const void* begin, bool on_device) {
      const Allocation* allocation = machine.find_allocation(begin, on_device ? count : 1);
      if (allocation == nullptr) return !on_device;
      return on_device && allocation->device == state->device;
    };
    const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
    const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
    if (!lies(src, from_device) || !lies(dst, to_device)) return cudaErrorInvalidValue;

    const auto copy = [=] { std::memcpy(dst, src, count); };
    if (from_device && to_device) return machine.submit(*state, copy);
    if (auto* capture = state->capturing()) {
      // Stricter than CUDA, which may record the host address for a replay to use long after.
      capture->invalidated = true;
      return cudaErrorStreamCaptureUnsupported;
    }
    if (to_device) {
      const auto* bytes = static_cast<const std::byte*>(src);
      return machine.submit(*state, [dst, staged = std::vector(bytes, bytes + count)] {
        std::memcpy(dst, staged.data(), staged.size());
      });
    }
    const cudaError_t status = machine.submit(*state, copy);
    ++machine.blocking_calls;
    machine.drain(*state);
    return status;
  });
}

// NOLINTEND(readability-identifier-naming)
