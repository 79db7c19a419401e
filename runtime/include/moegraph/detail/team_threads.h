#pragma once

#include <cstdint>

#include "moegraph/stream.h"

namespace moegraph::detail {

// A pool's threads, which stay together while they replay launches. A decoding step shares out
// hundreds of short loops, and would otherwise fork and join the pool for each.
class TeamThreads final : public Threads {
 public:
  // `pool` must give the range that starts at 0 to the calling thread, as OpenMP and torch do.
  explicit TeamThreads(const Threads& pool) : pool_(pool) {}

  int count() const override { return pool_.count(); }
  void parallel_for(std::int64_t size, std::int64_t grain, const Task& task) const override;

  // Runs them in order, on the calling thread.
  void replay(const HostStream::Launches& launches) const;

 private:
  const Threads& pool_;
};

}  // namespace moegraph::detail
