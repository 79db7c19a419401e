#pragma once

// The state behind the emulated CUDA runtime.

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "guarded_memory.h"

namespace moegraph::emulator {

struct DeviceModel {
  int architecture;
  int multiprocessors;

  bool has_clusters() const { return architecture >= 90; }
};

inline constexpr std::array<DeviceModel, 2> kDevices{{{90, 132}, {80, 108}}};

using Work = std::function<void()>;

struct Capture {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread;
  bool invalidated = false;
  std::vector<Work> nodes;
};

struct StreamState {
  int device = 0;
  bool blocking = true;  // ordered with its device's legacy default stream
  std::vector<Work> pending;
  std::optional<Capture> capture;  // if it began one
  StreamState* origin = nullptr;   // the stream whose capture it was forked into
  std::size_t unjoined = 0;        // the capture's length after its last node; 0 once joined

  Capture* capturing() {
    std::optional<Capture>& own = origin != nullptr ? origin->capture : capture;
    return own ? &*own : nullptr;
  }
};

struct Allocation {
  Allocation(int on_device, std::size_t size) : device(on_device), memory(size) {}

  int device;
  GuardedMemory memory;  // open only while its device works
};

struct HostThread {
  int device = 0;
  cudaError_t last_error = cudaSuccess;
};

HostThread& host_thread();

class Machine {
 public:
  // Every API call goes through here: it takes the lock, and keeps a failure for cudaGetLastError.
  static cudaError_t call(const std::function<cudaError_t(Machine&)>& body);

  // Null for a handle that was destroyed. The null handle is the current device's default stream.
  StreamState* find_stream(cudaStream_t handle);
  const Allocation* find_allocation(const void* begin, std::size_t size) const;

  // Work waits until something synchronises, as late as a GPU could run it.
  cudaError_t submit(StreamState& stream, Work work);
  void drain(StreamState& stream);
  void drain_device(int device);

  // For a call that allocates, frees or waits, which no graph could repeat. If a capture forbids
  // it, that capture is lost.
  cudaError_t permit_unsafe_call();

  void check_margins() const;

  std::list<StreamState> streams;  // the first are the devices' default streams
  std::list<Allocation> allocations;
  std::int64_t grids_run = 0;
  std::int64_t blocking_calls = 0;

 private:
  Machine();

  bool is_default(const StreamState& stream);

  std::mutex mutex_;
  std::optional<int> working_device_;
};

}  // namespace moegraph::emulator
