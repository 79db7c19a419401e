#include "machine.h"

#include <cstdio>
#include <exception>
#include <utility>

#include "fault.h"
#include "hardware.h"

namespace moegraph::emulator {

HostThread& host_thread() {
  static thread_local HostThread state;
  return state;
}

bool exists(int device) { return device >= 0 && device < std::ssize(hardware().devices); }
bool is_legacy(cudaStream_t handle) { return handle == nullptr || handle == cudaStreamLegacy; }

cudaError_t not_covered(const char* what) {
  std::fprintf(stderr, "CUDA emulator: not covered: %s\n", what);
  for (const Operator* op = host_thread().op.get(); op != nullptr; op = op->outer.get()) {
    std::fprintf(stderr, "  in %s\n", op->name);
  }
  return host_thread().last_error = cudaErrorNotSupported;
}

Work unless_superseded(Work work) {
  if (!host_thread().op) return work;
  return [op = host_thread().op, inner = std::move(work)] {
    if (!op->is_void()) inner();
  };
}

Machine::Machine() : orphans(hardware().devices.size()), context_uses(orphans.size()) {
  for (int device = 0; exists(device); ++device) streams.push_back({device});
  explain_signals();
}

cudaError_t Machine::call(const std::function<cudaError_t(Machine&)>& body) {
  static auto* const machine = new Machine;  // outlives every static that holds device memory
  const std::scoped_lock lock(machine->mutex_);
  const cudaError_t status = body(*machine);
  if (status != cudaSuccess) host_thread().last_error = status;
  return status;
}

cudaError_t Machine::call(cudaStream_t handle,
                          const std::function<cudaError_t(Machine&, StreamState&)>& body) {
  return call([&](Machine& machine) {
    StreamState* stream = machine.find_stream(handle);
    if (stream == nullptr) return cudaErrorInvalidResourceHandle;
    machine.use_context(stream->device);
    return body(machine, *stream);
  });
}

StreamState& Machine::default_stream(int device) { return *std::next(streams.begin(), device); }

StreamState* Machine::find_stream(cudaStream_t handle) {
  if (is_legacy(handle)) return &default_stream(host_thread().device);
  for (StreamState& stream : streams) {
    if (&stream == static_cast<void*>(handle)) return &stream;
  }
  return nullptr;
}

cudaError_t Machine::order_with_default_stream(StreamState& stream) {
  const StreamState* legacy = &default_stream(stream.device);
  for (StreamState& other : streams) {
    const bool is_ordered = other.device == stream.device && other.blocking && stream.blocking &&
                            (&other == legacy) != (&stream == legacy);
    if (!is_ordered) continue;
    if (other.capture) return other.capture->invalidate(cudaErrorStreamCaptureImplicit);
    merge(stream.queued, other.queued);
  }
  return cudaSuccess;
}

cudaError_t Machine::submit(StreamState& stream, Work work, int device) {
  if (stream.has_lost_capture()) return cudaErrorStreamCaptureInvalidated;
  if (!stream.capture) {
    if (const cudaError_t status = order_with_default_stream(stream)) return status;
  }
  auto node = std::make_shared<Node>(Node{std::move(work), device, std::move(stream.frontier())});
  stream.frontier() = {{++serial, std::move(node)}};
  if (stream.capture) {
    ++stream.capture->nodes;
  } else if (++stream.unwaited % hardware().queue_depth == 0) {
    run(stream.queued);
  }
  return cudaSuccess;
}

Frontier Machine::queued_on(int device) const {
  Frontier all = orphans[device];
  for (const StreamState& stream : streams) {
    if (stream.device == device) all.insert(stream.queued.begin(), stream.queued.end());
  }
  return all;
}

void Machine::run(const Frontier& frontier) {
  const std::optional<int> before = memory.open(std::nullopt);
  consume(frontier, [&](const Work& work, int device) {
    memory.open(device);
    try {
      work();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "CUDA emulator: a kernel failed: %s\n", error.what());
      fault_ = cudaErrorAssert;
    }
  });
  memory.open(before);
}

cudaError_t Machine::wait(const Frontier& frontier) {
  run(frontier);
  return std::exchange(fault_, cudaSuccess);
}

cudaError_t Machine::permit_unsafe_call() {
  ++blocking_calls;
  const cudaStreamCaptureMode own_mode = host_thread().capture_mode;
  if (own_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  cudaError_t status = cudaSuccess;
  for (const StreamState& stream : streams) {
    Capture* capture = stream.capture.get();
    if (capture == nullptr || capture->mode == cudaStreamCaptureModeRelaxed) continue;
    const bool both_global =
        capture->mode == cudaStreamCaptureModeGlobal && own_mode == cudaStreamCaptureModeGlobal;
    if (both_global || capture->thread == std::this_thread::get_id()) {
      status = capture->invalidate(cudaErrorStreamCaptureUnsupported);
    }
  }
  return status;
}

}  // namespace moegraph::emulator
