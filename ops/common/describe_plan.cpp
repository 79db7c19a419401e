#include "moegraph/detail/checker.h"
#include "moegraph/detail/sweep.h"
#include "route/plan.h"
#include "sample/plan.h"

namespace moegraph::detail {
namespace {

std::string describe(const LaunchShape& shape) {
  return formatted("{} x {} threads, clusters of {}, {} B shared", shape.blocks, shape.threads,
                   shape.cluster_size, shape.shared_bytes);
}

std::string describe(const GatePlan& plan) {
  return formatted("{} lanes a row, {}", plan.lanes_per_row,
                   plan.keys_per_lane > 0 ? formatted("{} keys a lane", plan.keys_per_lane)
                                          : "keys in shared memory");
}

std::string describe(const AlignPlan& plan) {
  return formatted("{} of {}; {} ranking warps", plan.one_launch ? "1 launch" : "2 launches",
                   describe(plan.shape), plan.ranking_warps);
}

// Only the sizes that plans read.
RouteParams routing_sizes(const Checker& check, const PlanQuery& query) {
  check.in_range("columns", query.columns, 1, kMaxExperts);
  check.in_range("k", query.k, 1, kMaxPicks);
  check.in_range("groups", query.groups, 1, query.columns);
  RouteParams p{};
  p.align.sorted_size =
      align_capacity(query.rows * query.k, query.columns, query.block_size, false);
  p.gate.rows = p.align.rows = static_cast<int>(query.rows);
  p.gate.experts = p.align.experts = static_cast<int>(query.columns);
  p.gate.k = p.align.k = static_cast<int>(query.k);
  p.gate.groups = static_cast<int>(query.groups);
  p.align.block_size = static_cast<int>(query.block_size);
  return p;
}

}  // namespace

std::string describe_plan(const PlanQuery& query, const GpuTraits& gpu) {
  const Checker check("describe_plan", Device::cpu());
  check.in_range("rows", query.rows, 1, std::numeric_limits<int>::max());
  const Tuning tuning = current_tuning();
  if (query.operation == "sample") {
    check.in_range("columns", query.columns, 1, kMaxVocabulary);
    return "1 launch of " +
           describe(plan_sample(query.rows, static_cast<int>(query.columns), gpu, tuning));
  }
  if (query.operation == "gate") {
    const GatePlan plan = plan_gate(routing_sizes(check, query).gate, tuning);
    return formatted("1 launch of {}; {}", describe(gate_shape(plan, query.rows, tuning)),
                     describe(plan));
  }
  if (query.operation == "align") {
    return describe(plan_align(routing_sizes(check, query).align, gpu, tuning));
  }
  if (query.operation != "route") {
    check.fail("operation is {}; expected gate, align, route or sample", query.operation);
  }
  const RoutePlan plan = plan_route(routing_sizes(check, query), gpu, tuning);
  return formatted("{}; {}", describe(plan.align), describe(plan.gate));
}

}  // namespace moegraph::detail
