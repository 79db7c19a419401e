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

// A tournament waits on shuffles, and needs other warps to fill the gaps.
template <class Row>
constexpr int kResidentBlocks = 3;
template <int Width>
constexpr int kResidentBlocks<TournamentRow<Width>> = 5;

template <class Row>
__global__ void __launch_bounds__(kGateMaxWarps* kWarpSize, kResidentBlocks<Row>)
    gate_kernel(const __grid_constant__ GateLaunch call) {
  gate_rows<Row>(call.params, call.plan, std::int64_t{block_id()} * call.rows_per_block,
                 call.params.rows);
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
