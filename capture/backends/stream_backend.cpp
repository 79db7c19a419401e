#include <utility>

#include "backends/arena.h"
#include "errors.h"
#include "moegraph/memory.h"
#include "moegraph/stream_backends.h"

namespace moegraph {
namespace {

// Recorded work holds bare addresses in the arena.
class PooledSegment final : public Segment {
 public:
  PooledSegment(std::shared_ptr<detail::Arena> arena, std::unique_ptr<Segment> work)
      : arena_(std::move(arena)), work_(std::move(work)) {}

  void launch() override { work_->launch(); }

 private:
  std::shared_ptr<detail::Arena> arena_;
  std::unique_ptr<Segment> work_;
};

}  // namespace

Tensor StreamBackend::allocate(DType dtype, const Dims& shape) {
  return moegraph::allocate(stream().device(), dtype, shape);
}

Tensor StreamBackend::allocate_intermediate(DType dtype, const Dims& shape) {
  std::optional<Tensor> tensor = arena_->take(dtype, shape, /*may_grow=*/!recording_);
  if (!tensor) {
    detail::refuse("the step allocated {} {} while recording, which is more than in its warm-up",
                   name_of(dtype), to_string(shape));
  }
  return *std::move(tensor);
}

void StreamBackend::begin_capture() {
  arena_ = shared_arena_.lock();
  if (!arena_) shared_arena_ = arena_ = std::make_shared<detail::Arena>(stream().device());
}

void StreamBackend::end_capture() { arena_.reset(); }

void StreamBackend::begin_pass() { arena_->rewind(); }

void StreamBackend::begin_segment() {
  start_recording();
  recording_ = true;
}

std::unique_ptr<Segment> StreamBackend::end_segment() {
  recording_ = false;
  std::unique_ptr<Segment> work = finish_recording();
  if (!work) return nullptr;
  return std::make_unique<PooledSegment>(arena_, std::move(work));
}

void StreamBackend::abort_segment() {
  recording_ = false;
  discard_recording();
}

}  // namespace moegraph
