#include "machine.h"

#include <utility>

#include "emulator/thread.h"
#include "fault.h"
#include "moegraph/detail/format.h"

namespace moegraph::emulator {

HostThread& host_thread() {
  static thread_local HostThread state;
  return state;
}

Machine::Machine() {
  for (int device = 0; device < std::ssize(kDevices); ++device) streams.push_back({device});
  explain_signals();
}

cudaError_t Machine::call(const std::function<cudaError_t(Machine&)>& body) {
  static auto* const machine = new Machine;  // outlives every static that holds device memory
  const std::scoped_lock lock(machine->mutex_);
  const cudaError_t status = body(*machine);
  if (status != cudaSuccess) host_thread().last_error = status;
  return status;
}

StreamState* Machine::find_stream(cudaStream_t handle) {
  if (handle == nullptr || handle == cudaStreamLegacy) {
    return &*std::next(streams.begin(), host_thread().device);
  }
  for (StreamState& stream : streams) {
    if (&stream == static_cast<void*>(handle)) return &stream;
  }
  return nullptr;
}

const Allocation* Machine::find_allocation(const void* begin, std::size_t size) const {
  for (const Allocation& allocation : allocations) {
    if (allocation.memory.holds(begin, size)) return &allocation;
  }
  return nullptr;
}

bool Machine::is_default(const StreamState& stream) {
  return &stream == &*std::next(streams.begin(), stream.device);
}

cudaError_t Machine::submit(StreamState& stream, Work work) {
  if (Capture* capture = stream.capturing()) {
    if (capture->invalidated) return cudaErrorStreamCaptureInvalidated;
    capture->nodes.push_back(std::move(work));
    if (stream.origin != nullptr) stream.unjoined = capture->nodes.size();
    return cudaSuccess;
  }
  for (StreamState& other : streams) {
    const bool ordered = other.device == stream.device && other.blocking && stream.blocking &&
                         is_default(other) != is_default(stream);
    if (!ordered) continue;
    if (other.capture) {
      other.capture->invalidated = true;
      return cudaErrorStreamCaptureImplicit;
    }
    drain(other);
  }
  stream.pending.push_back(std::move(work));
  return cudaSuccess;
}

void Machine::drain(StreamState& stream) {
  if (stream.pending.empty()) return;
  for (const Allocation& allocation : allocations) {
    if (allocation.device == stream.device) allocation.memory.open();
  }
  working_device_ = stream.device;
  for (const Work& work : std::exchange(stream.pending, {})) work();
  for (const Allocation& allocation : allocations) {
    if (allocation.device == stream.device) allocation.memory.close();
  }
}

void Machine::drain_device(int device) {
  for (StreamState& stream : streams) {
    if (stream.device == device) drain(stream);
  }
}

cudaError_t Machine::permit_unsafe_call() {
  ++blocking_calls;
  cudaError_t status = cudaSuccess;
  for (StreamState& stream : streams) {
    if (!stream.capture || stream.capture->mode == cudaStreamCaptureModeRelaxed) continue;
    if (stream.capture->mode == cudaStreamCaptureModeGlobal ||
        stream.capture->thread == std::this_thread::get_id()) {
      stream.capture->invalidated = true;
      status = cudaErrorStreamCaptureUnsupported;
    }
  }
  return status;
}

void Machine::check_margins() const {
  for (const Allocation& allocation : allocations) {
    if (allocation.device == working_device_ && !allocation.memory.margins_intact()) {
      fault(detail::formatted("a write just outside an allocation of {} bytes",
                              allocation.memory.bytes().size()));
    }
  }
}

}  // namespace moegraph::emulator
