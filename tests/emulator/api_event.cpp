// Events, and the forks and joins that they make in a capture.

#include "machine.h"

using moegraph::emulator::Capture;
using moegraph::emulator::Machine;
using moegraph::emulator::StreamState;

// NOLINTBEGIN(readability-identifier-naming): types and parameters are named as CUDA declares them

struct CUevent_st {
  cudaStream_t stream = nullptr;  // where it was last recorded
  bool captured = false;
  std::size_t nodes = 0;  // of that capture, at the time
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return Machine::call([&](Machine& machine) {
    StreamState* state = machine.find_stream(stream);
    if (event == nullptr || state == nullptr) return cudaErrorInvalidResourceHandle;
    const Capture* capture = state->capturing();
    *event = {stream, capture != nullptr, capture != nullptr ? capture->nodes.size() : 0};
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return Machine::call([&](Machine& machine) {
    StreamState* waiter = machine.find_stream(stream);
    StreamState* source = event != nullptr ? machine.find_stream(event->stream) : nullptr;
    if (waiter == nullptr || source == nullptr) return cudaErrorInvalidResourceHandle;
    Capture* capture = waiter->capturing();
    if (!event->captured && capture == nullptr) {
      machine.drain(*source);
    } else if (!event->captured) {
      capture->invalidated = true;
      return cudaErrorStreamCaptureIsolation;
    } else if (source->capture && (capture == nullptr || waiter->origin == source)) {
      waiter->origin = source;
    } else if (source->origin == waiter) {
      if (event->nodes >= source->unjoined) source->unjoined = 0;
    } else {
      return cudaErrorNotSupported;  // only forks from a capture's first stream, and joins to it
    }
    return cudaSuccess;
  });
}

// NOLINTEND(readability-identifier-naming)
