#include "align/chunk.cuh"
#include "moegraph/detail/launch.cuh"

namespace moegraph::detail {
namespace {

struct AlignLaunch {
  AlignParams params;
  AlignPlan plan;
};

__global__ void __launch_bounds__(kAlignMaxWarps* kWarpSize)
    align_kernel(const __grid_constant__ AlignLaunch call) {
  const AlignChunk chunk(call.params, call.plan);
  chunk.clear_outputs();
  chunk.run_first_launch();
}

__global__ void __launch_bounds__(kAlignMaxWarps* kWarpSize)
    align_finish_kernel(const __grid_constant__ AlignLaunch call) {
  AlignChunk(call.params, call.plan).run_second_launch();
}

}  // namespace

void finish_align(const AlignParams& params, const AlignPlan& plan, Stream stream) {
  if (plan.one_launch) return;
  launch("moegraph.align.finish", align_finish_kernel, plan.shape, stream,
         AlignLaunch{params, plan});
}

void run_on_gpu(const AlignParams& params, Stream stream) {
  const AlignPlan plan = plan_align(params, gpu_traits(stream.device().index), current_tuning());
  launch("moegraph.align", align_kernel, plan.shape, stream, AlignLaunch{params, plan});
  finish_align(params, plan, stream);
}

}  // namespace moegraph::detail
