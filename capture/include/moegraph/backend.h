#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "moegraph/stream.h"
#include "moegraph/tensor.h"

namespace moegraph {

// A step did something that a replay could not repeat.
class CaptureError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The work recorded between two breaks.
class Segment {
 public:
  virtual ~Segment() = default;

  // Submits the work to the backend's stream.
  virtual void launch() = 0;
};

// How work is recorded, and where its memory comes from. A capture makes these calls:
//
//   begin_capture
//     begin_pass, then the step runs for real
//     begin_pass, then for each stretch between breaks: begin_segment, end_segment
//   end_capture
//
// Managers that share a backend share its pool of intermediates, so they take turns.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual Stream stream() = 0;

  // Under the lock, before a call submits anything.
  virtual void begin_call() {}

  // Contiguous, uninitialised and the holder's alone. Never called within a segment.
  virtual Tensor allocate(DType dtype, const Dims& shape) = 0;

  // Memory that other graphs of this backend may use too. Called only within a pass.
  virtual Tensor allocate_intermediate(DType dtype, const Dims& shape) = 0;

  // If begin_capture returns, end_capture follows, whatever fails in between.
  virtual void begin_capture() = 0;
  virtual void end_capture() = 0;
  virtual void begin_pass() {}

  // If begin_segment returns, exactly one of the other two follows. A segment without work may be
  // null. The stream stops recording even if end_segment throws.
  virtual void begin_segment() = 0;
  virtual std::unique_ptr<Segment> end_segment() = 0;
  virtual void abort_segment() = 0;

  // As `allocate`, for what every call makes anew: results, and what a break allocates. A backend
  // may keep such memory for reuse until `release_transients`.
  virtual Tensor allocate_transient(DType dtype, const Dims& shape) {
    return allocate(dtype, shape);
  }
  virtual void release_transients() {}

  // What a graph keeps of an intermediate: its address, without stopping the pool from reusing it.
  virtual Tensor pin(const Tensor& intermediate) { return intermediate; }

  // The size of the pool of intermediates. Never called within a capture.
  virtual std::int64_t pool_bytes() { return 0; }

  // The last capture's graph is gone: gives back what it added to the pool, if that can be done.
  virtual void undo_pool_growth() {}

  // Held throughout every call of a manager. Hold it longer to keep borrowed results from another
  // thread's call.
  std::recursive_mutex& mutex() { return mutex_; }

 private:
  friend class Manager;

  // The lock, refused to a thread that is already inside a step: it would overwrite the pool.
  class Turn {
   public:
    explicit Turn(Backend& backend);
    ~Turn() { backend_.busy_ = false; }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    Backend& backend_;
    std::lock_guard<std::recursive_mutex> lock_;
  };

  std::recursive_mutex mutex_;
  bool busy_ = false;
};

}  // namespace moegraph
