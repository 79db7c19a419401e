#pragma once

// The backends that need no framework: they record whatever is submitted to their stream.

#include <cstdint>
#include <memory>

#include "moegraph/backend.h"

namespace moegraph {

namespace detail {
class Arena;
class Recycler;
}  // namespace detail

// Takes intermediates from one arena, which warm-ups grow, every graph reuses and the last graph
// frees. A recording that needs more than the arena holds is a CaptureError.
//
// Results, and what breaks allocate, are recycled in stream order once they are released. Before
// releasing one that another stream still reads, make this backend's stream wait for that one.
class StreamBackend : public Backend {
 public:
  Tensor allocate(DType dtype, const Dims& shape) final;
  Tensor allocate_intermediate(DType dtype, const Dims& shape) final;
  void begin_capture() final;
  void end_capture() final;
  void begin_pass() final;
  void begin_segment() final;
  std::unique_ptr<Segment> end_segment() final;
  void abort_segment() final;
  Tensor allocate_transient(DType dtype, const Dims& shape) final;
  void release_transients() final;
  std::int64_t pool_bytes() final;
  void undo_pool_growth() final;

 private:
  virtual void start_recording() = 0;
  virtual std::unique_ptr<Segment> finish_recording() = 0;
  virtual void discard_recording() = 0;

  std::weak_ptr<detail::Arena> shared_arena_;
  std::shared_ptr<detail::Arena> arena_;  // during a capture
  std::int64_t capacity_before_ = 0;      // the arena's, when the last capture began
  std::shared_ptr<detail::Recycler> recycler_;
  bool recording_ = false;
};

// Records a HostStream of its own. `threads` must outlive the backend.
class HostBackend final : public StreamBackend {
 public:
  explicit HostBackend(const Threads& threads) : stream_(threads) {}

  Stream stream() override { return stream_; }

 private:
  void start_recording() override;
  std::unique_ptr<Segment> finish_recording() override;
  void discard_recording() override;

  HostStream stream_;
};

// Records CUDA graphs by thread-local stream capture, so other threads may go on using the GPU.
// Only in builds with CUDA.
class CudaBackend final : public StreamBackend {
 public:
  // `stream` must outlive the backend. A host stream and CUDA's legacy default stream, which cannot
  // be captured, are std::invalid_argument.
  explicit CudaBackend(Stream stream);

  Stream stream() override { return stream_; }

 private:
  void start_recording() override;
  std::unique_ptr<Segment> finish_recording() override;
  void discard_recording() override;

  Stream stream_;
};

}  // namespace moegraph
