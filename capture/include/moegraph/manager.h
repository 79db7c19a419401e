#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "moegraph/backend.h"
#include "moegraph/buckets.h"
#include "moegraph/frame.h"
#include "moegraph/stats.h"

namespace moegraph {

namespace detail {
class Policy;
}

struct ManagerOptions {
  Buckets buckets;
  std::int64_t max_graphs = 64;  // calls that would need one more run eagerly

  // The most that Stats::bytes may reach. A bucket whose graph would pass it runs eagerly.
  std::optional<std::int64_t> memory_budget;

  // Captures nothing: every call runs the step for real, padded, on static buffers.
  bool debug = false;

  // Called within the call that meets a limit. By default the message goes to stderr.
  std::function<void(const Warning&)> warn;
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

// Told before each bucket of Manager::capture, and once more when `done` reaches `total`.
using Progress = std::function<void(std::int64_t done, std::int64_t total)>;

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
  // the bucket is 0. A call from within a step is a CaptureError, except from a break of a step
  // on another backend.
  Results run(const Step& step, std::span<const Value> arguments, const CallOptions& options = {});

  // Reuses `results`, so that a steady replay allocates nothing, on the host or the device.
  void run(const Step& step, std::span<const Value> arguments, const CallOptions& options,
           Results& results);

  // Captures the buckets that calls like `examples` still lack, largest first, so that the others
  // fit into its memory. The step and its breaks run for real once a bucket, with no live rows.
  // `examples` are not written to, and their rows are not read.
  void capture(const Step& step, std::span<const Value> examples, std::uint64_t key = 0,
               const Progress& progress = {});

  Stats stats() const;

  // Frees the graphs and their buffers; the counts of calls stay. A CaptureError within a step.
  void reset();

 private:
  std::shared_ptr<Backend> backend_;
  std::unique_ptr<detail::Policy> policy_;
};

}  // namespace moegraph
