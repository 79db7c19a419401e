#include "moegraph/manager.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "call.h"
#include "errors.h"
#include "graph.h"
#include "moegraph/detail/nvtx.h"
#include "staging/pad.h"

namespace moegraph {
namespace {

using detail::Call;
using detail::Graph;
using detail::NvtxRange;

// Checks the arguments. Nothing if none of them has rows.
std::optional<std::int64_t> count_rows(std::span<const Value> arguments, Device device) {
  const detail::Checker check = detail::capture_checker(device);
  std::optional<std::int64_t> rows;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Value& argument = arguments[i];
    const detail::Name name("argument {}", i);
    check.on_device(name.view(), argument.tensor);
    detail::encode_pad(name.view(), argument);
    if (!argument.has_rows()) continue;
    if (rows && argument.tensor.shape[0] != *rows) {
      check.fail(
          "{} has shape {}; expected {} rows like those before it, or a tensor marked as "
          "whole",
          name.view(), to_string(argument.tensor.shape), *rows);
    }
    rows = argument.tensor.shape[0];
  }
  check.in_range("the number of rows", rows.value_or(0), 0,
                 std::numeric_limits<std::int32_t>::max());
  return rows;
}

// Nothing if the call fits no bucket.
std::optional<std::int64_t> choose_bucket(const Buckets& buckets, std::optional<std::int64_t> rows,
                                          std::optional<std::int64_t> forced) {
  if (!forced) return rows ? buckets.fit(*rows) : 0;
  if (buckets.fit(*forced) != forced || *forced < rows.value_or(0)) {
    detail::capture_checker().fail("bucket is {}; expected one of {} that holds {} rows", *forced,
                                   fmt::join(buckets.sizes(), ", "), rows.value_or(0));
  }
  return forced;
}

}  // namespace

class Manager::State {
 public:
  State(Backend& backend, ManagerOptions options)
      : backend_(backend), options_(std::move(options)) {}

  void run(const Step& step, std::span<const Value> arguments, const CallOptions& options,
           Results& results) {
    if (!step) detail::capture_checker().fail("the step is empty; expected a function");
    const auto rows = count_rows(arguments, backend_.stream().device());
    const auto bucket = choose_bucket(options_.buckets, rows, options.bucket);
    const std::int64_t live = rows.value_or(0);

    const auto run_on = [&](Graph& graph, Pass pass) {
      graph.stage(backend_, arguments, live);
      Call call(backend_, graph, live);
      Outputs fresh;
      if (pass == Pass::kReplay) {
        call.replay();
      } else {
        fresh = pass == Pass::kEager ? call.run_eagerly(step) : call.capture(step);
      }
      const Outputs& produced = pass == Pass::kReplay ? graph.outputs : fresh;
      graph.deliver(backend_, produced, arguments, live, options.borrow, results);
      results.pass = pass;
      if (rows) counts_.padded_rows += graph.rows - live;
    };

    if (Graph* known = bucket ? find(options.key, *bucket, arguments) : nullptr) {
      const NvtxRange range("moegraph::replay");
      run_on(*known, Pass::kReplay);
      ++counts_.replays;
    } else if (bucket && std::cmp_less(graphs_.size(), options_.max_graphs)) {
      const NvtxRange range("moegraph::capture");
      Graph graph(backend_, arguments, *bucket, /*is_static=*/true);
      run_on(graph, Pass::kWarmUp);
      graphs_.emplace(signature_, std::move(graph));
      ++counts_.captures;
    } else {
      const NvtxRange range("moegraph::eager");
      Graph graph(backend_, arguments, options.bucket.value_or(live), options.bucket.has_value());
      run_on(graph, Pass::kEager);
      ++counts_.eager_runs;
    }
  }

  Stats stats() const {
    Stats stats = counts_;
    stats.graphs = std::ssize(graphs_);
    for (const auto& [signature, graph] : graphs_) {
      for (const auto& segment : graph.segments) stats.segments += segment ? 1 : 0;
    }
    return stats;
  }

  // Emptied before it is destroyed: a companion's destructor may ask for the statistics.
  void reset() { std::exchange(graphs_, {}); }

 private:
  // Leaves the call's signature in `signature_`.
  Graph* find(std::uint64_t key, std::int64_t bucket, std::span<const Value> arguments) {
    signature_.assign({static_cast<std::int64_t>(key), bucket});
    for (const Value& argument : arguments) {
      const Dims shape = detail::padded_shape(argument, /*rows=*/-1);
      signature_.insert(signature_.end(),
                        {static_cast<std::int64_t>(argument.tensor.dtype), shape.rank()});
      signature_.insert(signature_.end(), shape.begin(), shape.end());
    }
    const auto found = graphs_.find(signature_);
    if (found == graphs_.end()) return nullptr;
    const auto& companion = found->second.outputs.companion;
    if (!companion || !companion->is_stale()) return &found->second;
    // What outdated one graph has most likely outdated the others, which hold on to its memory.
    reset();
    ++counts_.invalidations;
    return nullptr;
  }

  Backend& backend_;
  ManagerOptions options_;
  std::map<std::vector<std::int64_t>, Graph> graphs_;
  std::vector<std::int64_t> signature_;  // kept for its capacity
  Stats counts_;
};

Manager::Manager(std::shared_ptr<Backend> backend, ManagerOptions options)
    : backend_(std::move(backend)) {
  const detail::Checker check = detail::capture_checker();
  if (!backend_) check.fail("the backend is null; expected one");
  if (options.max_graphs < 0)
    check.fail("max_graphs is {}; expected 0 or more", options.max_graphs);
  state_ = std::make_unique<State>(*backend_, std::move(options));
}

Manager::~Manager() = default;

Results Manager::run(const Step& step, std::span<const Value> arguments,
                     const CallOptions& options) {
  Results results;
  run(step, arguments, options, results);
  return results;
}

void Manager::run(const Step& step, std::span<const Value> arguments, const CallOptions& options,
                  Results& results) {
  const Backend::Turn turn(*backend_);
  state_->run(step, arguments, options, results);
}

Stats Manager::stats() const {
  const std::scoped_lock lock(backend_->mutex());
  return state_->stats();
}

void Manager::reset() {
  const Backend::Turn turn(*backend_);
  state_->reset();
}

}  // namespace moegraph
