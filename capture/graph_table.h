#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "graph.h"
#include "moegraph/stats.h"

namespace moegraph::detail {

// The graphs for calls that differ only in their rows.
struct Family {
  // New buffers are twice as large as the last, up to `most_rows`. Else buckets that are first used
  // in ascending order would take quadratic memory.
  Buffers buffers_for(std::int64_t bucket, std::int64_t most_rows) const;

  std::map<std::int64_t, Graph> graphs;     // by bucket
  std::optional<std::int64_t> over_budget;  // the smallest bucket that did not fit
  bool needs_exact_rows = false;            // padded rows would do harm
};

// A manager's graphs, by the key of a call and the layouts of its arguments.
class GraphTable {
 public:
  // Null if no such call has left anything. A hit allocates nothing.
  Family* find(std::uint64_t key, std::span<const Value> arguments);
  Family& find_or_add(std::uint64_t key, std::span<const Value> arguments);

  // What max_graphs bounds: the graphs, the notes of buckets over the budget, and bare families.
  std::int64_t entries() const;
  std::int64_t bytes() const;
  void add_held_graphs(Stats& stats) const;

  // Blames whatever takes the most values, among the graphs and this call.
  Warning explain_overflow(std::uint64_t key, std::span<const Value> arguments,
                           std::int64_t max_graphs);

  void drop_graphs();  // keeps the notes
  void clear();

 private:
  // The key, then for each argument its dtype, its rank and its shape with -1 for the rows.
  using Signature = std::vector<std::int64_t>;

  const Signature& sign(std::uint64_t key, std::span<const Value> arguments);

  std::map<Signature, Family> families_;
  Signature scratch_;  // kept for its capacity
};

}  // namespace moegraph::detail
