#include "backends/arena.h"

#include <algorithm>

#include "backends/release.h"
#include "errors.h"
#include "moegraph/detail/portable.h"

namespace moegraph::detail {
namespace {

constexpr std::int64_t kAlignment = 256;  // cudaMalloc's, which libraries count on
constexpr std::int64_t kSmallestChunk = 64 * 1024;

}  // namespace

void Arena::rewind() {
  current_ = 0;
  used_ = 0;
}

void Arena::shrink_to(std::int64_t capacity) {
  for (; capacity_ > capacity; chunks_.pop_back()) capacity_ -= chunks_.back().numel();
  rewind();
}

std::optional<Tensor> Arena::take(DType dtype, const Dims& shape, bool may_grow) {
  const std::int64_t bytes = round_up(checked_bytes(dtype, shape), kAlignment);
  for (; current_ < chunks_.size() && used_ + bytes > chunks_[current_].numel(); ++current_) {
    used_ = 0;
  }
  if (current_ == chunks_.size()) {
    if (!may_grow) return std::nullopt;
    // Doubling keeps the chunks few, and what is skipped at their ends in proportion.
    const std::int64_t size = std::max({bytes, capacity_, kSmallestChunk});
    chunks_.push_back(allocate_releasable(device_, DType::kUInt8, {size}));
    capacity_ += size;
  }
  const Tensor& chunk = chunks_[current_];
  void* data = static_cast<std::byte*>(chunk.data) + used_;
  used_ += bytes;
  return Tensor{TensorView::contiguous(data, dtype, shape, device_), chunk.owner};
}

}  // namespace moegraph::detail
