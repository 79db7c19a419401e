#pragma once

// What a manager tells of itself.

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace moegraph {

// Over all the graphs of one bucket.
struct BucketStats {
  std::int64_t hits = 0;  // replays
  std::int64_t captures = 0;
  double capture_seconds = 0;  // on the host, the warm-ups included
  std::int64_t graphs = 0;     // held now
  std::int64_t segments = 0;   // in those graphs, without the empty ones
  std::int64_t bytes = 0;      // what they added to the static arguments and to the pool
};

// Why calls ran without a graph.
struct EagerReasons {
  std::int64_t too_many_rows = 0;
  std::int64_t max_graphs = 0;
  std::int64_t memory_budget = 0;
  std::int64_t debug = 0;
  std::int64_t changing_state = 0;
  std::int64_t aliases = 0;  // a written argument shares memory with another, or with state
  std::int64_t padding = 0;  // the call that found out that padded rows do harm
};

// Calls that throw are not counted.
struct Stats {
  std::int64_t captures = 0;
  std::int64_t replays = 0;
  std::int64_t eager_runs = 0;
  std::int64_t padded_rows = 0;    // summed over calls
  std::int64_t invalidations = 0;  // times that a stale companion dropped the graphs
  std::int64_t graphs = 0;         // these three are the sums over `buckets`
  std::int64_t segments = 0;
  std::int64_t bytes = 0;
  EagerReasons eager_reasons;
  std::map<std::int64_t, BucketStats> buckets;  // those that were ever captured
};

// A limit has begun to send calls down the eager path.
struct Warning {
  enum class Cause : std::uint8_t {
    kMemoryBudget,      // given once for each bucket
    kTooManyBuckets,    // this and the next two: max_graphs was reached; one is given, once
    kChangingKey,       //
    kChangingArgument,  // in its dtype, or in a dimension other than rows
    kChangingState,
    kMixesRows,  // so `capture` has nothing to capture; given once
  };

  Cause cause = Cause::kMemoryBudget;
  std::size_t argument = 0;  // the one that changes
  std::string message;
  // Parts of the message, for a caller that has better names for its arguments and keys.
  std::string limit;   // that was reached, if it is max_graphs
  std::string layout;  // of the argument that changes
};

}  // namespace moegraph
