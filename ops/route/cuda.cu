#include "align/chunk.cuh"
#include "gate/rows.cuh"
#include "moegraph/detail/launch.cuh"
#include "route/plan.h"

namespace moegraph::detail {
namespace {

struct RouteLaunch {
  RouteParams params;
  RoutePlan plan;
};

// A block gates the rows of its own chunk, so a block barrier is all that the ids need.
template <class Row>
__global__ void __launch_bounds__(kAlignMaxWarps* kWarpSize, 1)
    route_kernel(const __grid_constant__ RouteLaunch call) {
  const AlignChunk chunk(call.params.align, call.plan.align);
  MOEGRAPH_NO_UNROLL
  for (std::int64_t row = chunk.begin_row(); row < chunk.end_row();) {
    row = gate_rows<Row>(call.params.gate, call.plan.gate, row, chunk.end_row());
  }
  chunk.clear_outputs();
  __syncthreads();
  chunk.run_first_launch();
}

}  // namespace

void run_on_gpu(const RouteParams& params, Stream stream) {
  const RoutePlan plan = plan_route(params, gpu_traits(stream.device().index), current_tuning());
  with_row_type(plan.gate, [&](auto row) {
    launch("moegraph.route", route_kernel<typename decltype(row)::type>, plan.align.shape, stream,
           RouteLaunch{params, plan});
  });
  finish_align(params.align, plan.align, stream);
}

}  // namespace moegraph::detail
