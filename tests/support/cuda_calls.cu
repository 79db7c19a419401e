#include "support/cuda_calls.h"

#include "moegraph/detail/cuda_streams.h"
#include "moegraph/detail/launch.cuh"

namespace moegraph::test {

using detail::check_cuda;
using detail::DeviceGuard;

std::shared_ptr<CUstream_st> create_cuda_stream(int device) {
  return {detail::create_stream(device), cudaStreamDestroy};
}

void synchronize_cuda(Stream stream) {
  check_cuda(cudaStreamSynchronize(stream.cuda()), "cudaStreamSynchronize");
}

void wait_for_cuda(Stream waiter, Stream awaited) {
  const DeviceGuard guard(awaited.device().index);
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreate");
  const std::shared_ptr<CUevent_st> owner(event, cudaEventDestroy);
  check_cuda(cudaEventRecord(event, awaited.cuda()), "cudaEventRecord");
  check_cuda(cudaStreamWaitEvent(waiter.cuda(), event, 0), "cudaStreamWaitEvent");
}

std::function<void()> record_cuda(Stream stream, const std::function<void()>& work) {
  const DeviceGuard guard(stream.device().index);
  // The strictest mode: an allocation or a synchronisation in `work` fails the capture.
  check_cuda(cudaStreamBeginCapture(stream.cuda(), cudaStreamCaptureModeGlobal), "begin capture");
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream.cuda(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  check_cuda(cudaStreamEndCapture(stream.cuda(), &graph), "end capture");
  const std::shared_ptr<CUgraph_st> graph_owner(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  check_cuda(cudaGraphInstantiate(&executable, graph, 0), "cudaGraphInstantiate");
  return [stream, owner = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
    check_cuda(cudaGraphLaunch(owner.get(), stream.cuda()), "cudaGraphLaunch");
  };
}

}  // namespace moegraph::test
