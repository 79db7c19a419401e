#include "policy.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <utility>

#include "call.h"
#include "errors.h"
#include "moegraph/detail/nvtx.h"

namespace moegraph::detail {
namespace {

[[noreturn]] void refuse_forced_padding() {
  refuse(
      "the call is padded to a given bucket, but its padded rows would reach a result or state; "
      "take charge of them with live_rows or pad values");
}

[[noreturn]] void refuse_aliases() {
  refuse(
      "an argument shares memory with another or with the step's state, and one of them is written "
      "to, but the step works on copies of its arguments; pass a clone");
}

bool undo(const Outputs& produced) { return produced.companion && produced.companion->undo(); }

// The rows of the graph that serves the call.
std::int64_t graph_rows(const Request& request, const Family* family) {
  const bool is_exact = family != nullptr && family->needs_exact_rows && request.rows;
  return is_exact ? request.live() : request.bucket;
}

}  // namespace

Policy::Policy(Backend& backend, ManagerOptions options)
    : backend_(backend), options_(std::move(options)) {
  if (options_.warn) return;
  options_.warn = [](const Warning& warning) {
    std::fputs((warning.message + '\n').c_str(), stderr);
  };
}

void Policy::serve(const Request& request) {
  if (request.bucket == Request::kNoBucket) {
    return run_eagerly(request, &EagerReasons::too_many_rows);
  }
  if (options_.debug) return run_for_debugging(request);

  Family* family = find_fresh_family(request);
  if (request.results == nullptr) churn_ = {};
  if (churn_.runs_eagerly()) return run_eagerly(request, &EagerReasons::changing_state);
  const std::int64_t bucket = graph_rows(request, family);
  if (bucket != request.bucket && request.results == nullptr) return warn_of_mixing();
  if (bucket != request.bucket && request.options.bucket) refuse_forced_padding();

  if (family != nullptr) {
    if (const auto found = family->graphs.find(bucket); found != family->graphs.end()) {
      return replay(request, found->second);
    }
    if (family->over_budget && *family->over_budget <= bucket) {
      return run_eagerly(request, &EagerReasons::memory_budget);
    }
  }
  // A family without graphs already counts as one.
  const bool is_bare = family != nullptr && family->graphs.empty() && !family->over_budget;
  if (!is_bare && !has_room(request)) return run_eagerly(request, &EagerReasons::max_graphs);
  capture(request, bucket, family);
}

Family* Policy::find_fresh_family(const Request& request) {
  Family* family = table_.find(request.options.key, request.arguments);
  if (family == nullptr || family->graphs.empty()) return family;
  auto found = family->graphs.find(graph_rows(request, family));
  // A new graph should not join stale ones, only to be dropped with them.
  if (found == family->graphs.end()) found = family->graphs.begin();
  const auto& companion = found->second.outputs.companion;
  if (!companion || !companion->is_stale()) return family;
  invalidate(companion);
  return nullptr;
}

void Policy::invalidate(std::shared_ptr<Companion> stale) {
  // What outdated one graph has most likely outdated the others, which hold on to its memory.
  table_.clear();
  ++counts_.invalidations;
  const Companion& companion = *stale;
  if (!churn_.on_invalidation(std::move(stale)) || std::exchange(warned_of_churn_, true)) return;
  options_.warn({.cause = Warning::Cause::kChangingState,
                 .message = formatted("moegraph.{}: {} keeps changing, so calls run eagerly until "
                                      "it holds; pass it as a tensor, or update a tensor in place",
                                      kCaptureOperation, companion.staleness())});
}

bool Policy::has_room(const Request& request) {
  if (table_.entries() < options_.max_graphs) return true;
  // max_graphs = 0 asks for eager runs, so it gives no warning.
  if (options_.max_graphs > 0 && !std::exchange(warned_of_max_graphs_, true)) {
    options_.warn(
        table_.explain_overflow(request.options.key, request.arguments, options_.max_graphs));
  }
  return false;
}

void Policy::warn_of_mixing() {
  if (std::exchange(warned_of_mixing_, true)) return;
  options_.warn({.cause = Warning::Cause::kMixesRows,
                 .message = formatted("moegraph.{}: padded rows would reach a result or state, so "
                                      "nothing is captured ahead of time; take charge of them with "
                                      "live_rows or pad values",
                                      kCaptureOperation)});
}

void Policy::replay(const Request& request, Graph& graph) {
  if (request.results == nullptr) return;
  Companion* companion = graph.outputs.companion.get();
  if (graph.loses_writes(request.arguments, companion)) {
    if (request.options.bucket) refuse_aliases();
    return run_eagerly(request, &EagerReasons::aliases);
  }
  const NvtxRange range("moegraph::replay");
  churn_.on_graph_call();
  graph.stage(backend_, request.arguments, request.live());
  Call(backend_, graph, request.live()).replay();
  if (companion != nullptr) companion->after_replay();
  // A break may have written to an argument for the first time.
  if (graph.loses_writes(request.arguments, companion)) refuse_aliases();
  deliver(request, graph, graph.outputs, Pass::kReplay);
  ++counts_.replays;
  ++counts_.buckets[graph.rows].hits;
}

void Policy::capture(const Request& request, std::int64_t bucket, const Family* family) {
  const NvtxRange range("moegraph::capture");
  const auto start = std::chrono::steady_clock::now();
  const std::int64_t pool_before = backend_.pool_bytes();
  const Buffers buffers =
      family != nullptr ? family->buffers_for(bucket, buckets().sizes().back()) : Buffers{};
  auto graph = std::make_unique<Graph>(backend_, request.arguments, bucket, true, buffers);
  graph->stage(backend_, request.arguments, request.live());
  const Outputs produced = Call(backend_, *graph, request.live()).capture(request.step);

  const PaddedRows padded_rows = padded_rows_of(produced);
  note_padded_rows(request, padded_rows);
  if (padded_rows == PaddedRows::kLeaked) {
    if (!request.rows || request.live() == bucket) refuse_forced_padding();
    if (!undo(produced)) refuse("padded rows have reached a result or state; use live_rows");
    graph.reset();
    return start_over(request);
  }
  churn_.on_graph_call();
  const bool is_void = request.results != nullptr &&
                       graph->loses_writes(request.arguments, produced.companion.get());
  if (!is_void) deliver(request, *graph, produced, Pass::kWarmUp);
  if (!graph->segments.empty()) {
    keep(request, std::move(graph), pool_before,
         std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  } else if (!is_void && request.results != nullptr) {
    count_eager_run(&EagerReasons::padding);
  }
  if (!is_void) return;
  if (!undo(produced) || request.options.bucket) refuse_aliases();
  run_eagerly(request, &EagerReasons::aliases);
}

void Policy::start_over(const Request& request) try { serve(request); } catch (...) {
  // The step fails without padding too, so nothing has been learnt about that.
  note_padded_rows(request, PaddedRows::kHandled);
  throw;
}

void Policy::note_padded_rows(const Request& request, PaddedRows found) {
  if (found == PaddedRows::kHarmless) return;
  table_.find_or_add(request.options.key, request.arguments).needs_exact_rows =
      found != PaddedRows::kHandled;
}

void Policy::keep(const Request& request, std::unique_ptr<Graph> graph, std::int64_t pool_before,
                  double seconds) {
  const std::int64_t bucket = graph->rows;
  // Another manager of the pool may have gone meanwhile, and taken some of it along.
  graph->bytes += std::max<std::int64_t>(backend_.pool_bytes() - pool_before, 0);
  const std::int64_t bytes = table_.bytes() + graph->bytes;
  if (options_.memory_budget && bytes > *options_.memory_budget) {
    graph.reset();
    return give_up(request, bucket, bytes, pool_before);
  }
  table_.find_or_add(request.options.key, request.arguments)
      .graphs.emplace(bucket, std::move(*graph));
  ++counts_.captures;
  ++counts_.buckets[bucket].captures;
  counts_.buckets[bucket].capture_seconds += seconds;
}

// What a graph costs is known only once it is captured. Its warm-up has served the call.
void Policy::give_up(const Request& request, std::int64_t bucket, std::int64_t bytes,
                     std::int64_t pool_before) {
  table_.find_or_add(request.options.key, request.arguments).over_budget = bucket;
  backend_.undo_pool_growth();
  // A pool that cannot shrink goes with its graphs, which are captured again on use.
  if (backend_.pool_bytes() > pool_before) table_.drop_graphs();
  if (request.results != nullptr) count_eager_run(&EagerReasons::memory_budget);
  if (!warned_of_budget_.insert(bucket).second) return;
  options_.warn(
      {.cause = Warning::Cause::kMemoryBudget,
       .message = formatted("moegraph.{}: the bucket of {} rows and larger ones run "
                            "eagerly: with it the graphs would hold {} bytes, and "
                            "memory_budget is {}",
                            kCaptureOperation, bucket, bytes, options_.memory_budget.value_or(0))});
}

void Policy::run_for_debugging(const Request& request) {
  if (request.results == nullptr) return;
  const std::int64_t bucket = request.bucket;
  // Buffers do not depend on the key.
  const Family* known = table_.find(0, request.arguments);
  const bool is_new = known == nullptr || !known->graphs.contains(bucket);
  if (is_new && table_.entries() >= options_.max_graphs) table_.clear();
  Family& family = table_.find_or_add(0, request.arguments);
  const Buffers buffers = family.buffers_for(bucket, buckets().sizes().back());
  Graph& graph =
      family.graphs.try_emplace(bucket, backend_, request.arguments, bucket, true, buffers)
          .first->second;
  graph.written.assign(graph.written.size(), false);
  run_once(request, graph, &EagerReasons::debug);
}

void Policy::run_eagerly(const Request& request, Reason reason) {
  if (request.results == nullptr) return;
  const std::optional<std::int64_t> forced = request.options.bucket;
  Graph graph(backend_, request.arguments, forced.value_or(request.live()), forced.has_value());
  run_once(request, graph, reason);
}

void Policy::run_once(const Request& request, Graph& graph, Reason reason) {
  const NvtxRange range("moegraph::eager");
  graph.stage(backend_, request.arguments, request.live());
  Call call(backend_, graph, request.live());  // it owns the intermediates
  const Outputs produced = call.run_eagerly(request.step);
  const bool has_leaked = padded_rows_of(produced) == PaddedRows::kLeaked;
  if (has_leaked || graph.loses_writes(request.arguments, produced.companion.get())) {
    undo(produced);
    has_leaked ? refuse_forced_padding() : refuse_aliases();
  }
  deliver(request, graph, produced, Pass::kEager);
  count_eager_run(reason);
}

void Policy::deliver(const Request& request, const Graph& graph, const Outputs& produced,
                     Pass pass) {
  if (request.results == nullptr) return;
  graph.deliver(backend_, produced, request.arguments, request.live(), request.options.borrow,
                *request.results);
  request.results->pass = pass;
  if (request.rows) counts_.padded_rows += graph.rows - request.live();
}

void Policy::count_eager_run(Reason reason) {
  ++counts_.eager_runs;
  ++(counts_.eager_reasons.*reason);
}

Stats Policy::stats() const {
  Stats stats = counts_;
  table_.add_held_graphs(stats);
  return stats;
}

void Policy::reset() {
  table_.clear();
  churn_ = {};
  backend_.release_transients();
}

}  // namespace moegraph::detail
