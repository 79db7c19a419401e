#include <algorithm>

#include "align/chunk.cuh"
#include "gate/rows.cuh"
#include "moegraph/detail/launch.cuh"
#include "route/params.h"

namespace moegraph::detail {
namespace {

struct RoutePlan {
  GatePlan gate;
  AlignPlan align;
};

RoutePlan plan_route(const RouteParams& p, const GpuTraits& gpu) {
  const GatePlan gate = plan_gate(p.gate);
  const int warps = std::min(kAlignMaxWarps, kMaxSharedBytes / gate.bytes_per_warp());
  const int limit =
      gpu.max_cluster_size > 1 ? tuning::kRouteClusterUpToRows : tuning::kRouteBlockUpToRows;
  AlignPlan align = plan_chunks(p.align, gpu, ceil_div(p.align.rows, warps * gate.rows_per_warp()),
                                warps, p.align.rows <= limit);
  // The two halves use the same shared memory in turn.
  align.shape.shared_bytes = std::max(align.shape.shared_bytes, warps * gate.bytes_per_warp());
  return {gate, align};
}

struct RouteLaunch {
  RouteParams params;
  RoutePlan plan;
};

// A block gates the rows of its own chunk, so a block barrier is all that the ids need.
template <class Row>
__global__ void __launch_bounds__(kAlignMaxWarps* kWarpSize, 1)
    route_kernel(const __grid_constant__ RouteLaunch call) {
  const AlignChunk chunk(call.params.align, call.plan.align);
  gate_rows<Row>(call.params.gate, call.plan.gate, chunk.begin_row(), chunk.end_row());
  __syncthreads();
  chunk.run_first_launch();
}

}  // namespace

void run_on_gpu(const RouteParams& params, Stream stream) {
  const RoutePlan plan = plan_route(params, gpu_traits(stream.device().index));
  with_row_type(plan.gate, [&](auto row) {
    launch("moegraph.route", route_kernel<typename decltype(row)::type>, plan.align.shape, stream,
           RouteLaunch{params, plan});
  });
  finish_align(params.align, plan.align, stream);
}

}  // namespace moegraph::detail
