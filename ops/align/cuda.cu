#include "align/chunk.cuh"
#include "moegraph/detail/launch.cuh"

namespace moegraph::detail {
namespace {

template <class Params, bool Finishes>
__global__ void __launch_bounds__(kAlignMaxWarps* kWarpSize, 1)
    align_kernel(const __grid_constant__ AlignLaunch<Params> call) {
  const AlignChunk chunk(call, uniform(warp_id()));
  if constexpr (Finishes) {
    chunk.prepare_second_launch();
    await_earlier_kernels();
    chunk.run_second_launch();
  } else {
    chunk.clear_counts();
    await_earlier_kernels();
    const LanePair first = chunk.read_pair();
    chunk.fill_outputs();
    chunk.run_first_launch(first, [] {});
  }
}

template <bool Finishes>
void launch_align(const char* name, const AlignParams& params, const AlignPlan& plan,
                  Stream stream) {
  const auto launch_with = [&]<class Params>(const Params& as) {
    launch_dependent(name, align_kernel<Params, Finishes>, plan.shape(), stream,
                     AlignLaunch<Params>{plan, as});
  };
  if (plan.has_one_round(params) && has_dense_layout(params) &&
      (Finishes || has_dense_ids(params))) {
    launch_with(dense_align(params));
  } else {
    launch_with(params);
  }
}

}  // namespace

void finish_align(const AlignParams& params, const AlignPlan& plan, Stream stream) {
  if (plan.meeting == AlignPlan::kAtSecondLaunch)
    launch_align<true>("moegraph.align.finish", params, plan_second_launch(params, plan), stream);
}

void run_on_gpu(const AlignParams& params, Stream stream) {
  const AlignPlan plan = plan_align(params, gpu_traits(stream.device().index), current_tuning());
  launch_align<false>("moegraph.align", params, plan, stream);
  finish_align(params, plan, stream);
}

}  // namespace moegraph::detail
