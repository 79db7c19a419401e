// Streams, stream capture and graphs. A captured graph is a list, in the order of submission.

#include <memory>
#include <utility>

#include "machine.h"

using moegraph::emulator::Capture;
using moegraph::emulator::host_thread;
using moegraph::emulator::Machine;
using moegraph::emulator::StreamState;
using moegraph::emulator::Work;

// NOLINTBEGIN(readability-identifier-naming): types and parameters are named as CUDA declares them

struct CUgraph_st {
  std::vector<Work> nodes;
};

struct CUgraphExec_st {
  std::shared_ptr<const std::vector<Work>> nodes;  // a launch in flight outlives the handle
};

namespace {

cudaError_t on_stream(cudaStream_t handle,
                      const std::function<cudaError_t(Machine&, StreamState&)>& body) {
  return Machine::call([&](Machine& machine) {
    StreamState* stream = machine.find_stream(handle);
    return stream != nullptr ? body(machine, *stream) : cudaErrorInvalidResourceHandle;
  });
}

cudaError_t refuse_if_capturing(StreamState& stream) {
  Capture* capture = stream.capturing();
  if (capture == nullptr) return cudaSuccess;
  capture->invalidated = true;
  return cudaErrorStreamCaptureUnsupported;
}

bool is_legacy(cudaStream_t handle) { return handle == nullptr || handle == cudaStreamLegacy; }

template <class Handle>
cudaError_t destroy(Handle* handle) {
  return Machine::call([&](Machine& machine) {
    if (handle == nullptr) return cudaErrorInvalidValue;
    delete handle;
    return machine.permit_unsafe_call();
  });
}

}  // namespace

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return Machine::call([&](Machine& machine) {
    machine.streams.push_back({host_thread().device, flags != cudaStreamNonBlocking});
    *pStream = reinterpret_cast<cudaStream_t>(&machine.streams.back());
    return cudaSuccess;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return on_stream(stream, [&](Machine& machine, StreamState& state) {
    if (is_legacy(stream)) return cudaErrorInvalidResourceHandle;
    machine.drain(state);
    machine.streams.remove_if([gone = &state](const StreamState& each) { return &each == gone; });
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return on_stream(stream, [](Machine& machine, StreamState& state) {
    if (const cudaError_t status = refuse_if_capturing(state)) return status;
    if (const cudaError_t status = machine.permit_unsafe_call()) return status;
    machine.drain(state);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return on_stream(stream, [&](Machine&, StreamState& state) {
    if (is_legacy(stream)) return cudaErrorStreamCaptureUnsupported;
    if (state.capturing() != nullptr) return cudaErrorIllegalState;
    state.capture = Capture{mode, std::this_thread::get_id()};
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  return on_stream(stream, [&](Machine&, StreamState& state) {
    *pCaptureStatus = cudaStreamCaptureStatusNone;
    if (const Capture* capture = state.capturing()) {
      *pCaptureStatus =
          capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    }
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  return on_stream(stream, [&](Machine& machine, StreamState& state) {
    *pGraph = nullptr;
    if (!state.capture) return cudaErrorIllegalState;
    if (state.capture->mode != cudaStreamCaptureModeRelaxed &&
        state.capture->thread != std::this_thread::get_id()) {
      return cudaErrorStreamCaptureWrongThread;
    }
    Capture capture = std::move(*state.capture);
    state.capture.reset();
    bool unjoined = false;
    for (StreamState& side : machine.streams) {
      if (side.origin != &state) continue;
      side.origin = nullptr;
      unjoined |= std::exchange(side.unjoined, 0) > 0;
    }
    if (capture.invalidated) return cudaErrorStreamCaptureInvalidated;
    if (unjoined) return cudaErrorStreamCaptureUnjoined;
    *pGraph = new CUgraph_st{std::move(capture.nodes)};
    return cudaSuccess;
  });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* numNodes) {
  return Machine::call([&](Machine&) {
    if (graph == nullptr) return cudaErrorInvalidValue;
    if (nodes != nullptr) return cudaErrorNotSupported;
    *numNodes = graph->nodes.size();
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return Machine::call([&](Machine&) {
    if (graph == nullptr) return cudaErrorInvalidValue;
    *pGraphExec = new CUgraphExec_st{std::make_shared<std::vector<Work>>(graph->nodes)};
    return cudaSuccess;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return on_stream(stream, [&](Machine& machine, StreamState& state) {
    if (graphExec == nullptr) return cudaErrorInvalidValue;
    if (const cudaError_t status = refuse_if_capturing(state)) return status;
    return machine.submit(state, [nodes = graphExec->nodes] {
      for (const Work& node : *nodes) node();
    });
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) { return destroy(graphExec); }

// NOLINTEND(readability-identifier-naming)
