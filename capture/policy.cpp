#include "policy.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <utility>

#include "call.h"
#include "errors.h"
#include "moegraph/detail/nvtx.h"

namespace moegraph::detail {

Policy::Policy(Backend& backend, ManagerOptions options)
    : backend_(backend), options_(std::move(options)) {
  if (options_.warn) return;
  options_.warn = [](const Warning& warning) {
    std::fputs((warning.message + '\n').c_str(), stderr);
  };
}

void Policy::serve(const Request& request) {
  if (request.bucket == Request::kNoBucket)
    return run_eagerly(request, &EagerReasons::too_many_rows);
  if (options_.debug) return run_for_debugging(request);
  if (Graph* graph = find_fresh_graph(request)) return replay(request, *graph);

  const Family* family = table_.find(request.options.key, request.arguments);
  if (family != nullptr && family->over_budget && *family->over_budget <= request.bucket) {
    return run_eagerly(request, &EagerReasons::memory_budget);
  }
  if (!has_room(request)) return run_eagerly(request, &EagerReasons::max_graphs);
  capture(request, family != nullptr ? family->donor(request.bucket) : nullptr);
}

Graph* Policy::find_fresh_graph(const Request& request) {
  Family* family = table_.find(request.options.key, request.arguments);
  if (family == nullptr || family->graphs.empty()) return nullptr;
  const auto found = family->graphs.find(request.bucket);
  Graph* graph = found == family->graphs.end() ? nullptr : &found->second;
  // A new graph should not join stale ones, only to be dropped with them.
  const auto& companion =
      (graph != nullptr ? *graph : family->graphs.begin()->second).outputs.companion;
  if (!companion || !companion->is_stale()) return graph;
  // What outdated one graph has most likely outdated the others, which hold on to its memory.
  table_.clear();
  ++counts_.invalidations;
  return nullptr;
}

bool Policy::has_room(const Request& request) {
  if (table_.entries() < options_.max_graphs) return true;
  // Who allows no graph at all needs no telling.
  if (options_.max_graphs > 0 && !std::exchange(warned_of_max_graphs_, true)) {
    options_.warn(
        table_.explain_overflow(request.options.key, request.arguments, options_.max_graphs));
  }
  return false;
}

void Policy::replay(const Request& request, Graph& graph) {
  if (request.results == nullptr) return;
  const NvtxRange range("moegraph::replay");
  run_on(request, graph, Pass::kReplay);
  ++counts_.replays;
  ++counts_.buckets[graph.rows].hits;
}

void Policy::capture(const Request& request, const Graph* donor) {
  const NvtxRange range("moegraph::capture");
  const auto start = std::chrono::steady_clock::now();
  const std::int64_t bucket = request.bucket;
  const std::int64_t pool_before = backend_.pool_bytes();
  std::optional<Graph> graph(std::in_place, backend_, request.arguments, bucket, true, donor);
  run_on(request, *graph, Pass::kWarmUp);
  // Another manager of the pool may have gone meanwhile, and taken some of it along.
  graph->bytes += std::max<std::int64_t>(backend_.pool_bytes() - pool_before, 0);

  const std::int64_t bytes = table_.bytes() + graph->bytes;
  if (options_.memory_budget && bytes > *options_.memory_budget) {
    graph.reset();
    return give_up(request, bytes, pool_before);
  }
  table_.find_or_add(request.options.key, request.arguments)
      .graphs.emplace(bucket, *std::move(graph));
  ++counts_.captures;
  BucketStats& counts = counts_.buckets[bucket];
  ++counts.captures;
  counts.capture_seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// What a graph costs is known only once it is captured. Its warm-up has served the call.
void Policy::give_up(const Request& request, std::int64_t bytes, std::int64_t pool_before) {
  const std::int64_t bucket = request.bucket;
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
  const NvtxRange range("moegraph::eager");
  const std::int64_t bucket = request.bucket;
  // Buffers do not depend on the key.
  const Family* known = table_.find(0, request.arguments);
  const bool is_new = known == nullptr || !known->graphs.contains(bucket);
  if (is_new && table_.entries() >= options_.max_graphs) table_.clear();
  Family& family = table_.find_or_add(0, request.arguments);
  Graph& graph =
      family.graphs
          .try_emplace(bucket, backend_, request.arguments, bucket, true, family.donor(bucket))
          .first->second;
  graph.written.assign(graph.written.size(), false);
  run_on(request, graph, Pass::kEager);
  count_eager_run(&EagerReasons::debug);
}

void Policy::run_eagerly(const Request& request, Reason reason) {
  if (request.results == nullptr) return;
  const NvtxRange range("moegraph::eager");
  const std::optional<std::int64_t> forced = request.options.bucket;
  Graph graph(backend_, request.arguments, forced.value_or(request.rows.value_or(0)),
              forced.has_value());
  run_on(request, graph, Pass::kEager);
  count_eager_run(reason);
}

void Policy::run_on(const Request& request, Graph& graph, Pass pass) {
  const std::int64_t live = request.rows.value_or(0);
  graph.stage(backend_, request.arguments, live);
  Call call(backend_, graph, live);
  Outputs fresh;
  if (pass == Pass::kReplay) {
    call.replay();
  } else {
    fresh = pass == Pass::kEager ? call.run_eagerly(request.step) : call.capture(request.step);
  }
  if (request.results == nullptr) return;
  const Outputs& produced = pass == Pass::kReplay ? graph.outputs : fresh;
  graph.deliver(backend_, produced, request.arguments, live, request.options.borrow,
                *request.results);
  request.results->pass = pass;
  if (request.rows) counts_.padded_rows += graph.rows - live;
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
  backend_.release_transients();
}

}  // namespace moegraph::detail
