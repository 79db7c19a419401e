#pragma once

#include <cstdint>
#include <memory>

#include "moegraph/frame.h"

namespace moegraph::detail {

// Notices a step whose state changes so often that its graphs are hardly ever replayed. Capturing
// costs several eager runs, so such a step runs eagerly until its state holds still.
class Churn {
 public:
  // `stale` has just dropped the graphs. True if the step is to run eagerly from now on.
  bool on_invalidation(std::shared_ptr<Companion> stale);

  void on_graph_call() { ++graph_calls_; }

  // Asked once for each call.
  bool runs_eagerly();

 private:
  static constexpr std::int64_t kFirstPatience = 4;

  std::int64_t graph_calls_ = 0;            // since the last invalidation
  std::int64_t wasted_captures_ = 0;        // in a row
  std::shared_ptr<Companion> witness_;      // of the state, while the step runs eagerly
  std::int64_t calm_calls_ = 0;             // since the witness saw a change
  std::int64_t patience_ = kFirstPatience;  // so many calm calls end the eager runs
};

}  // namespace moegraph::detail
