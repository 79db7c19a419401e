#include "history/params.h"
#include "moegraph/detail/launch.cuh"
#include "moegraph/detail/simt.cuh"

namespace moegraph::detail {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads)
    remember_kernel(const __grid_constant__ RememberParams p) {
  await_earlier_kernels();
  if (grid_thread_id() >= p.rows) return;
  p.remember(
      grid_thread_id(), [](std::uint32_t& word, std::uint32_t bit) { atomicOr(&word, bit); },
      [](std::uint32_t& count) { atomicAdd(&count, 1U); });
}

}  // namespace

void run_on_gpu(const RememberParams& params, Stream stream) {
  launch_dependent("moegraph.remember", remember_kernel,
                   {.blocks = ceil_div<std::int64_t>(params.rows, kThreads), .threads = kThreads},
                   stream, params);
}

}  // namespace moegraph::detail
