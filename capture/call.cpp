#include "call.h"

#include <utility>

#include "errors.h"
#include "moegraph/detail/nvtx.h"
#include "staging/pad.h"
#include "staging/stager.h"
#include "step_checks.h"

namespace moegraph::detail {
namespace {

thread_local bool capturing = false;

// Sets a flag for the length of a scope.
class Setting {
 public:
  Setting(bool& flag, bool value) : flag_(flag), before_(std::exchange(flag, value)) {}
  ~Setting() { flag_ = before_; }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;

 private:
  bool& flag_;
  bool before_;
};

// Runs `body`, and `undo` if it throws. The first failure is the cause, so it is the one reported.
template <class Body, class Undo>
auto with_undo(const Body& body, const Undo& undo) {
  try {
    return body();
  } catch (...) {
    const std::exception_ptr cause = std::current_exception();
    try {
      undo();
    } catch (...) {
      std::rethrow_exception(cause);
    }
    throw;
  }
}

std::vector<Tensor> tensors_of(std::span<const Value> values) {
  std::vector<Tensor> tensors;
  tensors.reserve(values.size());
  for (const Value& value : values) tensors.push_back(value.tensor);
  return tensors;
}

}  // namespace

PaddedRows padded_rows_of(const Outputs& outputs) {
  return outputs.companion ? outputs.companion->padded_rows() : PaddedRows::kHarmless;
}

bool Call::is_capturing_on_this_thread() { return capturing; }

Outputs Call::capture(const Step& step) {
  const Setting within(capturing, true);
  const auto both_passes = [&] {
    Outputs produced = run_pass(Pass::kWarmUp, step);
    if (padded_rows_of(produced) >= PaddedRows::kKeptOut && live_ < rows()) return produced;
    record(step);
    check_same_layout("the recorded step", produced.values, graph_.outputs.values);
    return produced;
  };
  backend_.begin_capture();
  Outputs produced = with_undo(both_passes, [&] { backend_.end_capture(); });
  backend_.end_capture();
  return produced;
}

void Call::replay() {
  for (std::size_t i = 0; i < graph_.segments.size(); ++i) {
    if (graph_.segments[i]) graph_.segments[i]->launch();
    if (i == graph_.breaks.size()) break;
    const RecordedBreak& recorded = graph_.breaks[i];
    const std::vector<Value> results = run_break(recorded.work);
    if (results.empty() && recorded.buffers.empty()) continue;
    check_break_results(results, i, graph_.live_rows.device, rows(), live_);
    check_same_layout(Name("break {}", i).view(), recorded.buffers, results);
    store_break_results(results, recorded.buffers, i);
  }
}

Outputs Call::run_pass(Pass pass, const Step& step) {
  pass_ = pass;
  breaks_reached_ = 0;
  if (pass != Pass::kEager) backend_.begin_pass();
  if (pass == Pass::kRecord) begin_segment();
  Outputs produced = step(*this);
  if (pass == Pass::kRecord) end_segment();
  if (padded_rows_of(produced) != PaddedRows::kLeaked) {
    check_step_results(produced.values, graph_.live_rows.device, rows());
  }
  return produced;
}

void Call::record(const Step& step) {
  const auto abort = [&] {
    if (std::exchange(in_segment_, false)) backend_.abort_segment();
  };
  try {
    graph_.outputs = with_undo([&] { return run_pass(Pass::kRecord, step); }, abort);
  } catch (const CudaError& error) {
    // The same work has just passed the warm-up.
    refuse("the step did something that CUDA cannot capture; move it into a break ({})",
           error.what());
  }
  if (breaks_reached_ != graph_.breaks.size() || graph_.segments.size() != breaks_reached_ + 1) {
    refuse("the step reached {} breaks while recording; expected {}, as in the warm-up",
           breaks_reached_, graph_.breaks.size());
  }
}

void Call::begin_segment() {
  backend_.begin_segment();
  in_segment_ = true;
}

void Call::end_segment() {
  if (!std::exchange(in_segment_, false)) refuse("the step went on after a segment had failed");
  graph_.segments.push_back(backend_.end_segment());
}

std::vector<Tensor> Call::eager(Break work) {
  if (!work) capture_checker().fail("a break is empty; expected a function");
  if (in_break_) return tensors_of(work(*this));

  const std::size_t index = breaks_reached_++;
  if (pass_ == Pass::kEager) return tensors_of(run_first_break(work, index));
  if (pass_ == Pass::kWarmUp) {
    graph_.breaks.push_back({.buffers = run_first_break(work, index)});
    std::vector<Tensor> results = tensors_of(graph_.breaks.back().buffers);
    // The recording needs only their layouts.
    for (Value& buffer : graph_.breaks.back().buffers) buffer.tensor.owner.reset();
    return results;
  }
  if (index >= graph_.breaks.size()) {
    refuse("the step reached more breaks while recording than the {} of its warm-up",
           graph_.breaks.size());
  }
  return record_break(graph_.breaks[index], std::move(work));
}

// A break's results are intermediates like any other, so layers and buckets share their memory.
std::vector<Tensor> Call::record_break(RecordedBreak& recorded, Break work) {
  end_segment();
  recorded.work = std::move(work);
  begin_segment();
  std::vector<Tensor> results;
  for (Value& buffer : recorded.buffers) {
    results.push_back(backend_.allocate_intermediate(buffer.tensor.dtype, buffer.tensor.shape));
    buffer.tensor = backend_.pin(results.back());
  }
  return results;
}

std::vector<Value> Call::run_break(const Break& work) {
  const NvtxRange range("moegraph::break");
  const Setting within(in_break_, true);
  const Setting outside(capturing, false);
  return work(*this);
}

// Only now are the shapes of its buffers known.
std::vector<Value> Call::run_first_break(const Break& work, std::size_t index) {
  std::vector<Value> results = run_break(work);
  check_break_results(results, index, graph_.live_rows.device, rows(), live_);
  if (!graph_.has_static_arguments) return results;

  std::vector<Value> buffers;
  buffers.reserve(results.size());
  for (const Value& result : results) {
    const Dims shape = padded_shape(result, rows());
    buffers.push_back({pass_ == Pass::kEager ? backend_.allocate(result.tensor.dtype, shape)
                                             : allocate(result.tensor.dtype, shape),
                       result.whole});
  }
  store_break_results(results, buffers, index);
  return buffers;
}

void Call::store_break_results(std::span<const Value> results, std::span<const Value> buffers,
                               std::size_t index) {
  if (results.empty()) return;
  const Name name("a result of break {}", index);
  Stager stager(stream());
  for (std::size_t i = 0; i < results.size(); ++i) {
    stager.copy_in(results[i].tensor, buffers[i].tensor, encode_pad(name.view(), results[i]));
  }
  stager.flush();
}

std::int64_t Call::live_count() const {
  if (!in_break_) {
    refuse("live_count was read outside a break, where a graph would freeze it; use live_rows");
  }
  return live_;
}

Tensor Call::allocate(DType dtype, const Dims& shape) {
  if (in_break_ && pass_ != Pass::kEager) return backend_.allocate_transient(dtype, shape);
  if (pass_ != Pass::kEager) return backend_.allocate_intermediate(dtype, shape);
  Tensor tensor = backend_.allocate(dtype, shape);
  if (!in_break_) eager_intermediates_.push_back(tensor.owner);
  return tensor;
}

void Call::mark_written(std::size_t argument) {
  if (argument >= graph_.written.size()) {
    capture_checker().fail("argument {} was marked as written; expected an index below {}",
                           argument, graph_.written.size());
  }
  graph_.written[argument] = true;
}

}  // namespace moegraph::detail
