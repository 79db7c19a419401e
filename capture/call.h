#pragma once

#include <cstddef>
#include <cstdint>

#include "graph.h"

namespace moegraph::detail {

PaddedRows padded_rows_of(const Outputs& outputs);

// Takes one call through a graph whose arguments are staged, and is the frame that its step sees.
class Call final : public Frame {
 public:
  Call(Backend& backend, Graph& graph, std::int64_t live)
      : backend_(backend), graph_(graph), live_(live) {}

  // Within a warm-up or a recording, and not in one of its breaks.
  static bool is_capturing_on_this_thread();

  Outputs run_eagerly(const Step& step) { return run_pass(Pass::kEager, step); }

  // Returns what the warm-up produced. Fills the graph too, unless the warm-up has shown that its
  // padded rows do harm.
  Outputs capture(const Step& step);

  void replay();

  Pass pass() const override { return pass_; }
  Stream stream() const override { return backend_.stream(); }
  std::span<const Tensor> arguments() const override { return graph_.arguments; }
  std::int64_t rows() const override { return graph_.rows; }
  const Tensor& live_rows() const override { return graph_.live_rows; }
  std::int64_t live_count() const override;
  Tensor allocate(DType dtype, const Dims& shape) override;
  std::vector<Tensor> eager(Break work) override;
  void mark_written(std::size_t argument) override;

 private:
  Outputs run_pass(Pass pass, const Step& step);
  void record(const Step& step);
  void begin_segment();
  void end_segment();

  std::vector<Tensor> record_break(RecordedBreak& recorded, Break work);
  std::vector<Value> run_break(const Break& work);
  std::vector<Value> run_first_break(const Break& work, std::size_t index);
  void store_break_results(std::span<const Value> results, std::span<const Value> buffers,
                           std::size_t index);

  Backend& backend_;
  Graph& graph_;
  std::int64_t live_;
  Pass pass_ = Pass::kReplay;
  std::size_t breaks_reached_ = 0;
  bool in_break_ = false;
  bool in_segment_ = false;
  // The pool keeps a graph's intermediates alive, so a step may hold mere views of them.
  std::vector<std::shared_ptr<void>> eager_intermediates_;
};

}  // namespace moegraph::detail
