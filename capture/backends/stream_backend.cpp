#include <utility>

#include "backends/arena.h"
#include "backends/recycler.h"
#include "backends/release.h"
#include "errors.h"
#include "moegraph/stream_backends.h"

namespace moegraph {
namespace {

// Recorded work holds bare addresses in the arena.
class PooledSegment final : public Segment {
 public:
  PooledSegment(std::shared_ptr<detail::Arena> arena, std::unique_ptr<Segment> work)
      : arena_(std::move(arena)), work_(std::move(work)) {}

  ~PooledSegment() override { detail::release(std::move(work_)); }
  PooledSegment(const PooledSegment&) = delete;
  PooledSegment& operator=(const PooledSegment&) = delete;

  void launch() override { work_->launch(); }

 private:
  std::shared_ptr<detail::Arena> arena_;
  std::shared_ptr<Segment> work_;
};

}  // namespace

Tensor StreamBackend::allocate(DType dtype, const Dims& shape) {
  return detail::allocate_releasable(stream().device(), dtype, shape);
}

Tensor StreamBackend::allocate_transient(DType dtype, const Dims& shape) {
  if (!recycler_) recycler_ = std::make_shared<detail::Recycler>(stream().device());
  return recycler_->take(dtype, shape);
}

void StreamBackend::release_transients() { recycler_.reset(); }

std::int64_t StreamBackend::pool_bytes() {
  const auto arena = shared_arena_.lock();
  return arena ? arena->capacity() : 0;
}

void StreamBackend::undo_pool_growth() {
  if (const auto arena = shared_arena_.lock()) arena->shrink_to(capacity_before_);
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
  capacity_before_ = arena_->capacity();
}

void StreamBackend::end_capture() {
  detail::resume_releases();
  arena_.reset();
}

void StreamBackend::begin_pass() { arena_->rewind(); }

void StreamBackend::begin_segment() {
  detail::hold_releases();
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
