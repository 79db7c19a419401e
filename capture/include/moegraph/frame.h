#pragma once

// What a step sees of the call that it runs in.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "moegraph/stream.h"
#include "moegraph/tensor.h"

namespace moegraph {

// What padded rows hold. A value that the dtype cannot represent is std::invalid_argument: a
// fraction or one out of range for an integer, a finite one that overflows a float.
using PadValue = std::variant<std::int64_t, double>;

// An argument or a result, of any strides. Dimension 0 is rows, unless it is `whole` or 0-d.
struct Value {
  Tensor tensor;
  bool whole = false;
  PadValue pad = std::int64_t{0};

  bool has_rows() const { return !whole && tensor.rank() > 0; }
};

enum class Pass : std::uint8_t {
  kEager,   // for real, and no graph is kept
  kWarmUp,  // for real, on the static buffers: a graph's first call
  kRecord,  // right after the warm-up; work is recorded and breaks are skipped
  kReplay,  // only breaks run
};

class Frame;

// Runs for real, once in every call. It is kept with the graph, so it holds by value the tensors
// that it reads. Each result has frame.rows() rows, or frame.live_count() rows and is padded, or is
// whole. Their number, dtypes and other dimensions never change. Else it is a CaptureError. A break
// that returns nothing, and writes to a tensor of the step instead, spares a vector and a copy.
using Break = std::function<std::vector<Value>(Frame&)>;

// Valid until the step or break that received it returns.
class Frame {
 public:
  virtual Pass pass() const = 0;
  virtual Stream stream() const = 0;

  // The call's arguments: contiguous, padded copies, except in an eager run without a forced
  // bucket, which gets the caller's own.
  virtual std::span<const Tensor> arguments() const = 0;

  // Dimension 0 of the arguments that have rows, padding included.
  virtual std::int64_t rows() const = 0;

  // The count of real rows, as int32 [1] on the device.
  virtual const Tensor& live_rows() const = 0;

  // The same on the host. A graph would freeze it, so outside a break it is a CaptureError.
  virtual std::int64_t live_count() const = 0;

  // Contiguous and uninitialised. It lasts to the end of the call, also if only a view of it is
  // kept; within a graph it comes from the pool. A break gets memory of its own each time, which it
  // may keep.
  virtual Tensor allocate(DType dtype, const Dims& shape) = 0;

  // Ends one segment and begins the next, with `work` between them. Returns its results at fixed
  // addresses, padded to rows(). Within a break, it just calls `work`.
  virtual std::vector<Tensor> eager(Break work) = 0;

  // Has this argument's live rows copied back to the caller, after this and every later call of
  // the graph.
  virtual void mark_written(std::size_t argument) = 0;

 protected:
  ~Frame() = default;
};

// What a pass has found out about the padded rows of its step.
enum class PaddedRows : std::uint8_t {
  kHarmless,  // as far as is known
  kHandled,   // the step has taken charge of them
  kKeptOut,   // they would reach a result or state, but this pass had none or kept them out
  kLeaked,    // they did, so this pass is void and its results are not looked at
};

// Whatever else a step wants kept with its graph, such as the layout of its results. It also tells
// the manager what only the step can know.
class Companion {
 public:
  virtual ~Companion() = default;

  // Asked before each replay. True drops all of the manager's graphs, and the call captures again.
  virtual bool is_stale() const { return false; }

  // A step that goes stale again and again runs eagerly, with a warning that quotes `staleness`.
  // Its last companion is then asked in each call whether the state has changed since the last.
  virtual std::string staleness() const { return "its state"; }
  virtual bool has_changed_again() { return false; }

  // Called when a replay has run, before its results are delivered. It may throw.
  virtual void after_replay() {}

  // After kKeptOut or kLeaked, such calls get graphs of their exact row count.
  virtual PaddedRows padded_rows() const { return PaddedRows::kHarmless; }

  // Whether the step reaches this memory by closure too, and either of the two ways writes to it.
  virtual bool conflicts_with(const TensorView& /*argument*/, bool /*is_written*/) const {
    return false;
  }

  // Takes back the effects of a void pass, so that the call can run again. Unless it returns true,
  // the call is a CaptureError.
  virtual bool undo() { return false; }
};

struct Outputs {
  std::vector<Value> values;  // each with frame.rows() rows or whole, else a CaptureError
  std::shared_ptr<Companion> companion;
};

// Called twice by a graph's first call and never on replay. Both passes must reach as many breaks
// and return the same shapes. What it reads by closure must outlive the graph.
using Step = std::function<Outputs(Frame&)>;

}  // namespace moegraph
