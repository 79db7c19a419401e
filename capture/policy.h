#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>

#include "churn.h"
#include "graph_table.h"
#include "moegraph/manager.h"

namespace moegraph::detail {

// One call, with its arguments checked.
struct Request {
  static constexpr std::int64_t kNoBucket = -1;

  const Step& step;
  std::span<const Value> arguments;
  const CallOptions& options;
  std::optional<std::int64_t> rows;  // nothing if no argument has rows
  std::int64_t bucket;               // kNoBucket if the call fits none
  Results* results;                  // null ahead of time: then it only captures, if it must

  std::int64_t live() const { return rows.value_or(0); }
};

// Decides whether a call replays, captures or runs eagerly, and keeps the counts.
class Policy {
 public:
  Policy(Backend& backend, ManagerOptions options);

  const Buckets& buckets() const { return options_.buckets; }
  void serve(const Request& request);
  Stats stats() const;
  void reset();

 private:
  using Reason = std::int64_t EagerReasons::*;

  Family* find_fresh_family(const Request& request);
  void invalidate(std::shared_ptr<Companion> stale);
  bool has_room(const Request& request);
  void replay(const Request& request, Graph& graph);
  void capture(const Request& request, std::int64_t bucket, const Family* family);
  void warn_of_mixing();
  void start_over(const Request& request);
  void note_padded_rows(const Request& request, PaddedRows found);
  void keep(const Request& request, std::unique_ptr<Graph> graph, std::int64_t pool_before,
            double seconds);
  void give_up(const Request& request, std::int64_t bucket, std::int64_t bytes,
               std::int64_t pool_before);
  void run_for_debugging(const Request& request);
  void run_eagerly(const Request& request, Reason reason);
  void run_once(const Request& request, Graph& graph, Reason reason);
  void deliver(const Request& request, const Graph& graph, const Outputs& produced, Pass pass);
  void count_eager_run(Reason reason);

  Backend& backend_;
  ManagerOptions options_;
  GraphTable table_;
  Churn churn_;
  Stats counts_;
  bool warned_of_mixing_ = false;
  bool warned_of_churn_ = false;
  bool warned_of_max_graphs_ = false;
  std::set<std::int64_t> warned_of_budget_;  // buckets
};

}  // namespace moegraph::detail
