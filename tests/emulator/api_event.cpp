// Events, and the forks and joins that they make in a capture.

#include <chrono>
#include <memory>
#include <utility>

#include "machine.h"

using moegraph::emulator::Capture;
using moegraph::emulator::Frontier;
using moegraph::emulator::is_legacy;
using moegraph::emulator::Machine;
using moegraph::emulator::not_covered;
using moegraph::emulator::StreamState;
using Clock = std::chrono::steady_clock;

// NOLINTBEGIN(readability-identifier-naming): types and parameters are named as CUDA declares them

struct CUevent_st {
  Frontier frontier;
  std::shared_ptr<Capture> capture;         // in which it was last recorded
  std::shared_ptr<Clock::time_point> time;  // null without timing
  bool was_queried = false;
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st;
  if ((flags & cudaEventDisableTiming) == 0) (*event)->time = std::make_shared<Clock::time_point>();
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return Machine::call([&](Machine&) {
    delete event;
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (flags != 0) return not_covered("an external event");
  return Machine::call(stream, [&](Machine& machine, StreamState& state) {
    if (event == nullptr) return cudaErrorInvalidResourceHandle;
    if (state.has_lost_capture()) return cudaErrorStreamCaptureInvalidated;
    if (event->time && !state.capture) {
      machine.submit(state, [time = event->time] { *time = Clock::now(); });
    }
    *event = {state.frontier(), state.capture, event->time};
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (flags != 0) return not_covered("an external event");
  return Machine::call(stream, [&](Machine&, StreamState& waiter) {
    if (event == nullptr) return cudaErrorInvalidResourceHandle;
    if (waiter.has_lost_capture()) return cudaErrorStreamCaptureInvalidated;
    if (event->capture && event->capture->origin == nullptr) return cudaErrorInvalidValue;
    if (waiter.capture && waiter.capture != event->capture) {
      return waiter.capture->invalidate(event->capture ? cudaErrorStreamCaptureMerge
                                                       : cudaErrorStreamCaptureIsolation);
    }
    if (event->capture && is_legacy(stream)) {
      return event->capture->invalidate(cudaErrorStreamCaptureImplicit);
    }
    waiter.capture = event->capture;
    merge(waiter.frontier(), event->frontier);
    return cudaSuccess;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return Machine::call([&](Machine& machine) {
    if (event->capture) return event->capture->invalidate(cudaErrorCapturedEvent);
    if (const cudaError_t status = machine.permit_unsafe_call()) return status;
    return machine.wait(event->frontier);
  });
}

// The first query finds the work pending. Whoever asks again is polling, and gets it done.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return Machine::call([&](Machine& machine) {
    if (event->capture || std::exchange(event->was_queried, true)) {
      return cudaEventSynchronize(event);
    }
    if (const cudaError_t status = machine.permit_unsafe_call()) return status;
    return is_done(event->frontier) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return Machine::call([&](Machine&) {
    if (!start->time || !end->time) return cudaErrorInvalidResourceHandle;
    *ms = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return is_done(start->frontier) && is_done(end->frontier) ? cudaSuccess : cudaErrorNotReady;
  });
}

// NOLINTEND(readability-identifier-naming)
