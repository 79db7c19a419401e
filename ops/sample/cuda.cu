#include <algorithm>

#include "moegraph/detail/launch.cuh"
#include "sample/device_row.cuh"
#include "tuning.h"

namespace moegraph::detail {
namespace {

static_assert(sizeof(SampleShared) <= kMaxSharedBytes);
static_assert(kMaxShortlist <= kSampleMaxThreads, "a shortlist needs a thread for each token");

// A row spreads over a cluster while multiprocessors would otherwise idle.
LaunchShape plan_sample(const SampleParams& p, const GpuTraits& gpu) {
  int blocks = 1;
  while (2 * blocks <= gpu.max_cluster_size && p.rows * 2 * blocks <= gpu.multiprocessors &&
         2 * blocks * tuning::kSampleTokensPerBlock <= p.vocabulary) {
    blocks *= 2;
  }
  return {.blocks = p.rows * blocks,
          .threads = std::min(round_up(p.vocabulary, kWarpSize), kSampleMaxThreads),
          .shared_bytes = sizeof(SampleShared),
          .cluster_size = blocks};
}

struct SampleLaunch {
  SampleParams params;
  Cluster cluster;
};

template <class T>
__global__ void __launch_bounds__(kSampleMaxThreads, 1)
    sample_kernel(const __grid_constant__ SampleLaunch call) {
  const int index = block_id() / call.cluster.size;
  DeviceRow<T> row(call.params, index, call.cluster,
                   *reinterpret_cast<SampleShared*>(shared_memory()));
  sample_row(row, call.params, index);
  call.cluster.sync();  // no block may leave while another can still read its shared memory
}

}  // namespace

void run_on_gpu(const SampleParams& params, Stream stream) {
  const LaunchShape shape = plan_sample(params, gpu_traits(stream.device().index));
  with_float_type(params.logits.dtype, [&](auto element) {
    launch(params.filtered ? "moegraph.filter_logits" : "moegraph.sample",
           sample_kernel<decltype(element)>, shape, stream,
           SampleLaunch{params, {shape.cluster_size}});
  });
}

}  // namespace moegraph::detail
