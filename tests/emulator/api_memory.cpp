// Device memory, pinned host memory, and copies.

#include <cstring>
#include <vector>

#include "hardware.h"
#include "machine.h"

using moegraph::emulator::Allocation;
using moegraph::emulator::hardware;
using moegraph::emulator::host_thread;
using moegraph::emulator::kEveryDevice;
using moegraph::emulator::Machine;
using moegraph::emulator::not_covered;
using moegraph::emulator::StreamState;
using moegraph::emulator::unless_superseded;
using moegraph::emulator::Work;

namespace {

cudaError_t allocate(void** pointer, std::size_t size, cudaMemoryType type) {
  return Machine::call([&](Machine& machine) {
    const int device = host_thread().device;
    machine.use_context(device);
    if (const cudaError_t status = machine.permit_unsafe_call()) return status;
    if (type == cudaMemoryTypeDevice && size > machine.memory.free_bytes(device)) {
      return cudaErrorMemoryAllocation;
    }
    *pointer = size == 0 ? nullptr : machine.memory.allocate(type, device, size);
    return cudaSuccess;
  });
}

cudaError_t release(void* pointer) {
  return Machine::call([&](Machine& machine) {
    machine.use_context(host_thread().device);
    if (const cudaError_t status = machine.permit_unsafe_call()) return status;
    if (pointer == nullptr) return cudaSuccess;
    const Allocation* allocation = machine.memory.find(pointer);
    if (allocation == nullptr) return cudaErrorInvalidValue;
    machine.run(machine.queued_on(allocation->device));
    return machine.memory.release(pointer) ? cudaSuccess : cudaErrorInvalidValue;
  });
}

cudaMemoryType type_of(const Machine& machine, const void* address) {
  const Allocation* allocation = machine.memory.find(address);
  return allocation != nullptr ? allocation->type : cudaMemoryTypeUnregistered;
}

Work copy(void* target, const void* source, std::size_t size) {
  return unless_superseded([=] { std::memmove(target, source, size); });
}

cudaError_t copy_between(Machine& machine, StreamState& stream, void* target, int target_device,
                         const void* source, int source_device, std::size_t size) {
  if (!machine.memory.is_on_device(target_device, target, size) ||
      !machine.memory.is_on_device(source_device, source, size)) {
    return cudaErrorInvalidValue;
  }
  return machine.submit(stream, copy(target, source, size), kEveryDevice);
}

// Pageable memory is read at once, or written before the call returns.
cudaError_t copy_pageable(Machine& machine, StreamState& stream, void* target, const void* source,
                          std::size_t size) {
  // Stricter than CUDA, which may record the host address for a replay to use long after.
  if (stream.capture) return stream.capture->invalidate(cudaErrorStreamCaptureUnsupported);
  if (type_of(machine, target) == cudaMemoryTypeUnregistered) {
    if (const cudaError_t status = machine.submit(stream, copy(target, source, size)))
      return status;
    ++machine.blocking_calls;
    return machine.wait(stream.queued);
  }
  const auto* bytes = static_cast<const std::byte*>(source);
  return machine.submit(stream,
                        unless_superseded([target, staged = std::vector(bytes, bytes + size)] {
                          std::memcpy(target, staged.data(), staged.size());
                        }));
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): parameters are named as CUDA declares them

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return allocate(devPtr, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned /*flags*/) {
  return allocate(pHost, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* devPtr) { return release(devPtr); }
cudaError_t cudaFreeHost(void* ptr) { return release(ptr); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return Machine::call([&](Machine& machine) {
    machine.use_context(host_thread().device);
    *free = machine.memory.free_bytes(host_thread().device);
    *total = hardware().memory_bytes;
    return cudaSuccess;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  return Machine::call([&](Machine& machine) {
    const Allocation* allocation = machine.memory.find(ptr);
    void* address = const_cast<void*>(ptr);
    *attributes = {type_of(machine, ptr),
                   allocation != nullptr ? allocation->device : cudaInvalidDeviceId, address,
                   address};
    return cudaSuccess;
  });
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return Machine::call(stream, [&](Machine& machine, StreamState& state) {
    return machine.submit(state, unless_superseded([=] { std::memset(devPtr, value, count); }));
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return Machine::call(stream, [&](Machine& machine, StreamState& state) {
    if (count == 0) return cudaSuccess;
    const Allocation* source = machine.memory.find(src);
    const Allocation* target = machine.memory.find(dst);
    if (kind == cudaMemcpyDeviceToDevice && source != nullptr && target != nullptr &&
        source->device != target->device) {
      return copy_between(machine, state, dst, target->device, src, source->device, count);
    }
    const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
    const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
    const auto lies = [&](const void* begin, bool on_device) {
      if (on_device) return machine.memory.is_on_device(state.device, begin, count);
      return type_of(machine, begin) != cudaMemoryTypeDevice;
    };
    if (!lies(src, from_device) || !lies(dst, to_device)) return cudaErrorInvalidValue;
    if (const auto& op = host_thread().op; op && op->is_void() && !to_device) {
      return not_covered("an operator reads on the host what its own kernel wrote");
    }
    if (type_of(machine, src) == cudaMemoryTypeUnregistered ||
        type_of(machine, dst) == cudaMemoryTypeUnregistered) {
      return copy_pageable(machine, state, dst, src, count);
    }
    return machine.submit(state, copy(dst, src, count));
  });
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int dstDevice, const void* src, int srcDevice,
                                size_t count, cudaStream_t stream) {
  return Machine::call(stream, [&](Machine& machine, StreamState& state) {
    return copy_between(machine, state, dst, dstDevice, src, srcDevice, count);
  });
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind kind) {
  if (const cudaError_t status = cudaMemcpyAsync(dst, src, count, kind, nullptr)) return status;
  return cudaStreamSynchronize(nullptr);
}

// NOLINTEND(readability-identifier-naming)
