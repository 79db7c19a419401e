#include <algorithm>

#include "gate/rows.cuh"
#include "moegraph/detail/launch.cuh"

namespace moegraph::detail {
namespace {

struct GateLaunch {
  GateParams params;
  GatePlan plan;
  int rows_per_block;
};

template <class Row>
__global__ void __launch_bounds__(kGateMaxWarps* kWarpSize, 4)
    gate_kernel(const __grid_constant__ GateLaunch call) {
  const std::int64_t begin = std::int64_t{block_id()} * call.rows_per_block;
  gate_rows<Row>(call.params, call.plan, begin,
                 std::min(begin + call.rows_per_block, call.params.rows));
}

}  // namespace

void run_on_gpu(const GateParams& params, Stream stream) {
  const Tuning tuning = current_tuning();
  const GatePlan plan = plan_gate(params, tuning);
  const LaunchShape shape = gate_shape(plan, params.rows, tuning);
  const GateLaunch call{params, plan, shape.threads / plan.lanes_per_row};
  with_row_type(plan, [&](auto row) {
    launch("moegraph.gate", gate_kernel<typename decltype(row)::type>, shape, stream, call);
  });
}

}  // namespace moegraph::detail
