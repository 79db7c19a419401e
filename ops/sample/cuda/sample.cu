#include "moegraph/detail/launch.cuh"
#include "sample/cuda/row.cuh"

namespace moegraph::detail {
namespace {

static_assert(sizeof(SampleShared) <= kSampleSharedBytes);
static_assert(kMaxShortlist <= kSampleMaxThreads, "a shortlist needs a thread for each token");

struct SampleLaunch {
  SampleParams params;
  Cluster cluster;
};

__global__ void __launch_bounds__(kSampleMaxThreads, 1)
    sample_kernel(const __grid_constant__ SampleLaunch call) {
  const int index = block_id() / call.cluster.size;
  DeviceRow row(call.params, index, call.cluster);
  sample_row(row, call.params, index);
  call.cluster.sync();  // no block may leave while another can still read its shared memory
}

}  // namespace

void run_on_gpu(const SampleParams& params, Stream stream) {
  const LaunchShape shape = plan_sample(params.rows, params.vocabulary,
                                        gpu_traits(stream.device().index), current_tuning());
  launch(params.filtered ? "moegraph.filter_logits" : "moegraph.sample", sample_kernel, shape,
         stream, SampleLaunch{params, {shape.cluster_size}});
}

}  // namespace moegraph::detail
