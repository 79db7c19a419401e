#include <memory>
#include <stdexcept>
#include <type_traits>

#include "moegraph/detail/cuda_streams.h"
#include "moegraph/detail/launch.cuh"
#include "moegraph/stream_backends.h"

namespace moegraph {
namespace {

using detail::check_cuda;
using detail::DeviceGuard;

// At exit the runtime may be gone already, and the graphs with it: the status does not matter.
struct DestroyGraph {
  void operator()(cudaGraph_t graph) const { cudaGraphDestroy(graph); }
  void operator()(cudaGraphExec_t executable) const { cudaGraphExecDestroy(executable); }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, DestroyGraph>;

class CudaSegment final : public Segment {
 public:
  CudaSegment(cudaGraph_t graph, Stream stream) : stream_(stream) {
    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaGraphInstantiate(&executable, graph, 0), "cudaGraphInstantiate");
    executable_.reset(executable);
  }

  ~CudaSegment() override {
    const DeviceGuard guard(stream_.device().index, std::nothrow);
    executable_.reset();
  }
  CudaSegment(const CudaSegment&) = delete;
  CudaSegment& operator=(const CudaSegment&) = delete;

  void launch() override {
    const DeviceGuard guard(stream_.device().index);
    check_cuda(cudaGraphLaunch(executable_.get(), stream_.cuda()), "cudaGraphLaunch");
  }

 private:
  Stream stream_;
  Owned<cudaGraphExec_t> executable_;
};

}  // namespace

bool detail::is_capturing(Stream stream) {
  const DeviceGuard guard(stream.device().index);
  cudaStreamCaptureStatus status{};
  check_cuda(cudaStreamIsCapturing(stream.cuda(), &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

CUstream_st* detail::create_stream(int device) {
  const DeviceGuard guard(device);
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  return stream;
}

CudaBackend::CudaBackend(Stream stream) : stream_(stream) {
  if (stream.cuda() == nullptr || stream.cuda() == cudaStreamLegacy) {
    throw std::invalid_argument(
        "moegraph.CudaBackend: the stream is a host stream or the legacy default stream; expected "
        "a CUDA stream that can be captured");
  }
}

void CudaBackend::start_recording() {
  const DeviceGuard guard(stream_.device().index);
  check_cuda(cudaStreamBeginCapture(stream_.cuda(), cudaStreamCaptureModeThreadLocal),
             "cudaStreamBeginCapture");
}

std::unique_ptr<Segment> CudaBackend::finish_recording() {
  const DeviceGuard guard(stream_.device().index);
  cudaGraph_t captured = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream_.cuda(), &captured);
  if (status == cudaErrorStreamCaptureUnjoined) {
    cudaGetLastError();
    throw CaptureError(
        "moegraph.graphed: the step left work on a side stream; make the step's stream wait for "
        "it before each break and before the end");
  }
  check_cuda(status, "cudaStreamEndCapture");
  const Owned<cudaGraph_t> graph(captured);
  std::size_t nodes = 0;
  check_cuda(cudaGraphGetNodes(graph.get(), nullptr, &nodes), "cudaGraphGetNodes");
  if (nodes == 0) return nullptr;
  return std::make_unique<CudaSegment>(graph.get(), stream_);
}

void CudaBackend::discard_recording() {
  const DeviceGuard guard(stream_.device().index);
  cudaGraph_t captured = nullptr;
  // An invalidated capture ends with an error, which no later call should report as its own.
  if (cudaStreamEndCapture(stream_.cuda(), &captured) != cudaSuccess) cudaGetLastError();
  const Owned<cudaGraph_t> graph(captured);
}

}  // namespace moegraph
