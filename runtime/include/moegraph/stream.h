#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "moegraph/device.h"

struct CUstream_st;  // what cudaStream_t points to

namespace moegraph {

// The threads that the CPU kernels run on. Implement it to share your engine's pool.
class Threads {
 public:
  using Task = std::function<void(std::int64_t begin, std::int64_t end)>;

  virtual ~Threads() = default;
  virtual int count() const = 0;

  // Runs `task` over disjoint ranges that cover [0, size), each of about `grain` items or more,
  // and returns when all are done.
  virtual void parallel_for(std::int64_t size, std::int64_t grain, const Task& task) const = 0;
};

class OpenMpThreads final : public Threads {
 public:
  // 0 takes OpenMP's default.
  explicit OpenMpThreads(int count = 0);

  int count() const override { return count_; }
  void parallel_for(std::int64_t size, std::int64_t grain, const Task& task) const override;

 private:
  int count_;
};

// The CPU's counterpart of a CUDA stream: work runs before `submit` returns, or is recorded for
// replay. For one thread at a time; `threads` must outlive it and what it records.
class HostStream {
 public:
  using Launches = std::vector<std::function<void()>>;

  explicit HostStream(const Threads& threads) : threads_(&threads) {}

  const Threads& threads() const { return *threads_; }

  // `work` may outlive this call, so it holds what it needs by value.
  template <class Work>
  void submit(Work&& work) {
    if (recording_) {
      recorded_.emplace_back(std::forward<Work>(work));
    } else {
      work();
    }
  }

  bool is_recording() const { return recording_; }
  void begin_recording() { recording_ = true; }
  Launches end_recording() {
    recording_ = false;
    return std::exchange(recorded_, {});
  }

 private:
  const Threads* threads_;
  bool recording_ = false;
  Launches recorded_;
};

// Where an operation runs. It does not own the stream that it names.
class Stream {
 public:
  Stream(HostStream& host) : host_(&host) {}
  Stream(int cuda_device, CUstream_st* cuda) : device_(Device::cuda(cuda_device)), cuda_(cuda) {}

  Device device() const { return device_; }
  HostStream& host() const { return *host_; }
  CUstream_st* cuda() const { return cuda_; }

 private:
  Device device_;
  HostStream* host_ = nullptr;
  CUstream_st* cuda_ = nullptr;
};

}  // namespace moegraph
