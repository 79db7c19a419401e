#include "capture/stats.h"

namespace moegraph::python {
namespace {

namespace nb = nanobind;

nb::dict to_python(const BucketStats& stats) {
  nb::dict counts;
  counts["hits"] = stats.hits;
  counts["captures"] = stats.captures;
  counts["capture_seconds"] = stats.capture_seconds;
  counts["graphs"] = stats.graphs;
  counts["segments"] = stats.segments;
  counts["bytes"] = stats.bytes;
  return counts;
}

nb::dict to_python(const EagerReasons& reasons) {
  nb::dict counts;
  counts["too_many_rows"] = reasons.too_many_rows;
  counts["max_graphs"] = reasons.max_graphs;
  counts["memory_budget"] = reasons.memory_budget;
  counts["debug"] = reasons.debug;
  counts["changing_state"] = reasons.changing_state;
  counts["aliases"] = reasons.aliases;
  counts["padding"] = reasons.padding;
  return counts;
}

}  // namespace

nb::dict to_python(const Stats& stats) {
  nb::dict buckets;
  for (const auto& [rows, bucket] : stats.buckets) buckets[nb::int_(rows)] = to_python(bucket);
  nb::dict counts;
  counts["captures"] = stats.captures;
  counts["replays"] = stats.replays;
  counts["eager_runs"] = stats.eager_runs;
  counts["padded_rows"] = stats.padded_rows;
  counts["invalidations"] = stats.invalidations;
  counts["graphs"] = stats.graphs;
  counts["segments"] = stats.segments;
  counts["bytes"] = stats.bytes;
  counts["eager_reasons"] = to_python(stats.eager_reasons);
  counts["buckets"] = buckets;
  return counts;
}

}  // namespace moegraph::python
