#include "gate/rows.cuh"
#include "moegraph/detail/launch.cuh"

namespace moegraph::detail {
namespace {

template <class Rows>
__global__ void __launch_bounds__(kGateWarps* kWarpSize, 6)
    gate_kernel(const __grid_constant__ GateLaunch call) {
  const int warp = uniform(warp_id());
  auto* scratch = reinterpret_cast<Key*>(shared_memory());
  await_earlier_kernels();
  if constexpr (std::is_same_v<Rows, SharedRow>) {
    const std::int64_t row = std::int64_t{block_id()} * block_warps() + warp;
    if (row < call.params.rows)
      SharedRow::gate(call.params, row, scratch + warp * call.words_per_warp);
  } else {
    const int first = block_id() * call.dense.rows_per_block + warp * Rows::kRows;
    if (first < call.dense.rows)
      Rows::gate(call, first, call.dense.rows, scratch + warp * kPoppedWords);
  }
}

}  // namespace

void run_on_gpu(const GateParams& params, Stream stream) {
  const GatePlan plan = plan_gate(params, current_tuning());
  with_rows(plan, [&](auto rows) {
    launch_dependent("moegraph.gate", gate_kernel<typename decltype(rows)::type>,
                     gate_shape(plan, params.rows), stream,
                     GateLaunch(params, plan, kGateWarps * plan.rows_per_warp));
  });
}

}  // namespace moegraph::detail
