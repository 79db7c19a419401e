// Stream capture and graphs. A graph is a list, in an order that its forks and joins allow.

#include <memory>
#include <utility>

#include "machine.h"

using moegraph::emulator::Capture;
using moegraph::emulator::Frontier;
using moegraph::emulator::host_thread;
using moegraph::emulator::is_legacy;
using moegraph::emulator::Machine;
using moegraph::emulator::not_covered;
using moegraph::emulator::StreamState;
using moegraph::emulator::Work;

// NOLINTBEGIN(readability-identifier-naming): types and parameters are named as CUDA declares them

struct CUgraph_st {
  std::shared_ptr<const std::vector<Work>> nodes;  // a launch in flight outlives the handle
};

struct CUgraphExec_st {
  CUgraph_st graph;
  Frontier last_launch;  // CUDA orders the launches of one graph, whatever their streams
};

namespace {

// CUDA's documentation does not say that a capture bears this, so here it does not.
template <class Handle>
cudaError_t destroy(Handle* handle) {
  return Machine::call([&](Machine& machine) {
    if (handle == nullptr) return cudaErrorInvalidValue;
    machine.use_context(host_thread().device);
    delete handle;
    return machine.permit_unsafe_call();
  });
}

}  // namespace

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, host_thread().capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return Machine::call(stream, [&](Machine& machine, StreamState& state) {
    if (is_legacy(stream)) return cudaErrorStreamCaptureUnsupported;
    if (state.capture) return cudaErrorIllegalState;
    state.capture = std::make_shared<Capture>(
        Capture{++machine.serial, mode, std::this_thread::get_id(), &state});
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  return Machine::call(stream, [&](Machine&, StreamState& state) {
    *pCaptureStatus = state.capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (state.has_lost_capture()) *pCaptureStatus = cudaStreamCaptureStatusInvalidated;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  *pGraph = nullptr;
  return Machine::call(stream, [&](Machine& machine, StreamState& state) {
    const std::shared_ptr<Capture> capture = state.capture;
    if (!capture) return cudaErrorIllegalState;
    if (capture->origin != &state) return capture->invalidate(cudaErrorStreamCaptureUnmatched);
    if (capture->mode != cudaStreamCaptureModeRelaxed &&
        capture->thread != std::this_thread::get_id()) {
      return capture->invalidate(cudaErrorStreamCaptureWrongThread);
    }
    auto joined = std::make_shared<std::vector<Work>>();
    consume(state.captured, [&](Work work, int /*device*/) { joined->push_back(std::move(work)); });
    capture->origin = nullptr;
    for (StreamState& each : machine.streams) {
      if (each.capture != capture) continue;
      each.capture = nullptr;
      each.captured.clear();
    }
    if (capture->invalidated) return cudaErrorStreamCaptureInvalidated;
    if (joined->size() != capture->nodes) return cudaErrorStreamCaptureUnjoined;
    *pGraph = new CUgraph_st{std::move(joined)};
    return cudaSuccess;
  });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* numNodes) {
  return Machine::call([&](Machine&) {
    if (graph == nullptr) return cudaErrorInvalidValue;
    if (nodes != nullptr) return not_covered("the nodes of a graph");
    *numNodes = graph->nodes->size();
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return Machine::call([&](Machine&) {
    if (graph == nullptr) return cudaErrorInvalidValue;
    *pGraphExec = new CUgraphExec_st{*graph};
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(pGraphExec, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return Machine::call(stream, [&](Machine& machine, StreamState& state) {
    if (graphExec == nullptr) return cudaErrorInvalidValue;
    if (state.capture) return state.capture->invalidate(cudaErrorStreamCaptureUnsupported);
    merge(state.queued, graphExec->last_launch);
    const cudaError_t status = machine.submit(state, [nodes = graphExec->graph.nodes] {
      for (const Work& node : *nodes) node();
    });
    graphExec->last_launch = state.queued;
    return status;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) { return destroy(graphExec); }

// NOLINTEND(readability-identifier-naming)
