#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "moegraph/backend.h"
#include "moegraph/buckets.h"
#include "moegraph/frame.h"

namespace moegraph {

struct ManagerOptions {
  Buckets buckets;
  std::int64_t max_graphs = 64;  // calls that would need one more run eagerly
};

struct CallOptions {
  // Selects the graph, with the bucket and the arguments' dtypes and other dimensions. It stands
  // for all else that decides what the step does.
  std::uint64_t key = 0;

  // One of the buckets, large enough for the call. It is padded to that even if it runs eagerly.
  std::optional<std::int64_t> bucket;

  // Results are not copied, and last until the next call on the same backend. One that shares
  // memory with a static argument is copied all the same, so it can be the next call's argument.
  bool borrow = false;
};

struct Results {
  std::vector<Tensor> tensors;           // the live rows, or whole; ready in stream order
  std::shared_ptr<Companion> companion;  // from the pass that produced them
  Pass pass = Pass::kEager;              // kEager, kWarmUp or kReplay
};

// Calls that throw are not counted.
struct Stats {
  std::int64_t captures = 0;
  std::int64_t replays = 0;
  std::int64_t eager_runs = 0;
  std::int64_t padded_rows = 0;    // summed over calls
  std::int64_t invalidations = 0;  // times that a stale companion dropped the graphs
  std::int64_t graphs = 0;         // held now
  std::int64_t segments = 0;       // in those graphs, without the empty ones
};

// Runs a step on graphs: pads each call to a bucket, captures on first use, then replays.
//
// Any thread may call it. After an exception, the manager and its backend remain usable; the call
// may have had part of its effects.
class Manager {
 public:
  explicit Manager(std::shared_ptr<Backend> backend, ManagerOptions options = {});
  ~Manager();
  Manager(const Manager&) = delete;
  Manager& operator=(const Manager&) = delete;

  // Has the step's effects exactly once. Arguments are on the backend's device and agree in their
  // rows, else std::invalid_argument. Zero rows take the smallest bucket; if no argument has rows,
  // the bucket is 0. A call from within a step of the same backend is a CaptureError.
  Results run(const Step& step, std::span<const Value> arguments, const CallOptions& options = {});

  // Reuses `results`, so that a borrowed replay allocates nothing, on the host or the device.
  void run(const Step& step, std::span<const Value> arguments, const CallOptions& options,
           Results& results);

  Stats stats() const;

  // Frees the graphs and their buffers; the counts of calls stay. A CaptureError within a step.
  void reset();

 private:
  class State;

  std::shared_ptr<Backend> backend_;
  std::unique_ptr<State> state_;
};

}  // namespace moegraph
