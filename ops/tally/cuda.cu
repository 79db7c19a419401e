#include "moegraph/detail/launch.cuh"
#include "moegraph/detail/simt.cuh"
#include "tally/params.h"

namespace moegraph::detail {
namespace {

constexpr int kThreads = 256;  // and as many rows a block

// A block counts in shared memory first, so that a popular expert costs it one global atomic.
__global__ void __launch_bounds__(kThreads) tally_kernel(const __grid_constant__ TallyParams p) {
  auto* const counts = reinterpret_cast<unsigned*>(shared_memory());
  for (int bin = thread_id(); bin < p.bins(); bin += kThreads) counts[bin] = 0;
  __syncthreads();
  await_earlier_kernels();

  const std::int64_t first_row = std::int64_t{block_id()} * kThreads;
  const int rows = static_cast<int>(std::min<std::int64_t>(p.rows - first_row, +kThreads));
  if (thread_id() < rows) atomicAdd(&counts[p.bin_of_row(first_row + thread_id())], 1U);
  for (int pair = thread_id(); pair < rows * p.k; pair += kThreads) {
    const int bin = p.bin_of_pick(first_row + pair / p.k, pair % p.k);
    if (bin != TallyParams::kNoBin) atomicAdd(&counts[bin], 1U);
  }
  __syncthreads();

  for (int bin = thread_id(); bin < p.bins(); bin += kThreads) {
    if (counts[bin] != 0) add_atomically(p.total(bin), counts[bin]);
  }
}

}  // namespace

void run_on_gpu(const TallyParams& params, Stream stream) {
  launch_dependent("moegraph.tally", tally_kernel,
                   {.blocks = ceil_div<std::int64_t>(params.rows, kThreads),
                    .threads = kThreads,
                    .shared_bytes = params.bins() * static_cast<int>(sizeof(unsigned))},
                   stream, params);
}

}  // namespace moegraph::detail
