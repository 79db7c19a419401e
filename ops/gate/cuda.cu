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
__global__ void __launch_bounds__(tuning::kGateWarps* kWarpSize, 4)
    gate_kernel(const __grid_constant__ GateLaunch call) {
  const std::int64_t begin = std::int64_t{block_id()} * call.rows_per_block;
  gate_rows<Row>(call.params, call.plan, begin,
                 std::min(begin + call.rows_per_block, call.params.rows));
}

}  // namespace

void run_on_gpu(const GateParams& params, Stream stream) {
  const GatePlan plan = plan_gate(params);
  const int warps = std::min(tuning::kGateWarps, kMaxSharedBytes / plan.bytes_per_warp());
  const GateLaunch call{params, plan, warps * plan.rows_per_warp()};
  const LaunchShape shape{.blocks = ceil_div<std::int64_t>(params.rows, call.rows_per_block),
                          .threads = warps * kWarpSize,
                          .shared_bytes = warps * plan.bytes_per_warp()};
  with_row_type(plan, [&](auto row) {
    launch("moegraph.gate", gate_kernel<typename decltype(row)::type>, shape, stream, call);
  });
}

}  // namespace moegraph::detail
