// Streams.

#include "machine.h"

using moegraph::emulator::host_thread;
using moegraph::emulator::is_legacy;
using moegraph::emulator::Machine;
using moegraph::emulator::StreamState;

// NOLINTBEGIN(readability-identifier-naming): parameters are named as CUDA declares them

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags, int priority) {
  return Machine::call([&](Machine& machine) {
    machine.use_context(host_thread().device);
    machine.streams.push_back({host_thread().device, flags != cudaStreamNonBlocking, priority});
    *pStream = reinterpret_cast<cudaStream_t>(&machine.streams.back());
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  if (is_legacy(stream)) return host_thread().last_error = cudaErrorInvalidResourceHandle;
  return Machine::call(stream, [](Machine& machine, StreamState& state) {
    merge(machine.orphans[state.device], state.queued);
    machine.streams.remove_if([gone = &state](const StreamState& each) { return &each == gone; });
    return cudaSuccess;
  });
}

cudaError_t cudaStreamGetPriority(cudaStream_t hStream, int* priority) {
  return Machine::call(hStream, [&](Machine&, StreamState& state) {
    *priority = state.priority;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return Machine::call(stream, [](Machine& machine, StreamState& state) {
    if (state.capture) return state.capture->invalidate(cudaErrorStreamCaptureUnsupported);
    if (const cudaError_t status = machine.permit_unsafe_call()) return status;
    state.unwaited = 0;
    return machine.wait(state.queued);
  });
}

// Work runs only when the host asks for it, so whoever polls gets it done.
cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

// NOLINTEND(readability-identifier-naming)
