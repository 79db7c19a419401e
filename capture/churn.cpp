#include "churn.h"

#include <algorithm>
#include <utility>

namespace moegraph::detail {
namespace {

constexpr std::int64_t kFewCalls = 2;  // a capture and one replay
constexpr std::int64_t kMostWastedCaptures = 6;
constexpr std::int64_t kMostPatience = 4096;

}  // namespace

bool Churn::on_invalidation(std::shared_ptr<Companion> stale) {
  if (std::exchange(graph_calls_, 0) > kFewCalls) {
    *this = {};
    return false;
  }
  if (++wasted_captures_ < kMostWastedCaptures) return false;
  // A step that relapses at once waits longer for its next try.
  if (wasted_captures_ > kMostWastedCaptures) patience_ = std::min(4 * patience_, kMostPatience);
  witness_ = std::move(stale);
  calm_calls_ = 0;
  return true;
}

bool Churn::runs_eagerly() {
  if (!witness_) return false;
  calm_calls_ = witness_->has_changed_again() ? 0 : calm_calls_ + 1;
  if (calm_calls_ >= patience_) witness_.reset();
  return witness_ != nullptr;
}

}  // namespace moegraph::detail
