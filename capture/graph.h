#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "moegraph/backend.h"
#include "moegraph/frame.h"
#include "moegraph/manager.h"

namespace moegraph::detail {

struct RecordedBreak {
  Break work;
  std::vector<Value> buffers;  // in the pool: where its results go, for the next segment to read
};

struct Graph;

// Where a graph's static arguments come from.
struct Buffers {
  // For the same arguments and with room: its first rows are taken.
  const Graph* larger_graph = nullptr;
  std::int64_t capacity = 0;  // else new ones are made, with at least so many rows
};

// All that a replay needs. An eager run makes one for itself, without segments.
struct Graph {
  // Without `is_static`, the step works on the caller's arguments themselves.
  Graph(Backend& backend, std::span<const Value> given, std::int64_t bucket, bool is_static,
        Buffers buffers = {});

  // Whether a write would miss an alias, because the step works on copies of `given`.
  bool loses_writes(std::span<const Value> given, const Companion* companion) const;

  // Copies the arguments, resets their padding and sets the live count.
  void stage(Backend& backend, std::span<const Value> given, std::int64_t live) const;

  // Hands the caller the live rows of `produced`, and what the step wrote to its arguments.
  void deliver(Backend& backend, const Outputs& produced, std::span<const Value> given,
               std::int64_t live, bool borrow, Results& results) const;

  std::int64_t rows;
  std::int64_t capacity;  // the rows that its static arguments have room for
  bool has_static_arguments;
  std::vector<Tensor> arguments;
  std::vector<bool> written;
  Tensor live_rows;
  std::vector<std::unique_ptr<Segment>> segments;  // around and between the breaks; null if empty
  std::vector<RecordedBreak> breaks;
  Outputs outputs;
  std::int64_t bytes = 0;  // what it added to the memory that was held before

 private:
  bool can_lend(const TensorView& result, std::span<const Value> given) const;
};

// The shape of `value` in a bucket of `rows`.
Dims padded_shape(const Value& value, std::int64_t rows);

}  // namespace moegraph::detail
