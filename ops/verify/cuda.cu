// One block takes the rows in windows of its size. Each row of a window learns its first matching
// child, and then one thread follows each request down those links until they leave the window.

#include <algorithm>
#include <array>

#include "moegraph/detail/launch.cuh"
#include "moegraph/detail/simt.cuh"
#include "verify/params.h"

namespace moegraph::detail {
namespace {

constexpr int kMaxThreads = 1024;
constexpr unsigned kNoChild = ~0U;

struct AcceptShared {
  std::array<unsigned, kMaxThreads> first_child;
  unsigned reach;
};

// How far a child stands behind its parent at most. It keeps the search for a window's children
// short.
MOEGRAPH_DEVICE unsigned reach_of_parents(const AcceptParams& p, unsigned& shared_reach) {
  if (thread_id() == 0) shared_reach = 0;
  __syncthreads();
  unsigned reach = 0;
  MOEGRAPH_NO_UNROLL
  for (unsigned row = thread_id(); row < p.rows; row += kMaxThreads) {
    const int parent = p.drafts.parent_of(row);
    if (parent >= 0) reach = std::max(reach, row - parent);
  }
  atomicMax(&shared_reach, reach);
  __syncthreads();
  return shared_reach;
}

__global__ void __launch_bounds__(kMaxThreads)
    accept_kernel(const __grid_constant__ AcceptParams p) {
  auto& [first_child, shared_reach] = *reinterpret_cast<AcceptShared*>(shared_memory());
  const auto rows = static_cast<unsigned>(p.rows);
  await_earlier_kernels();
  MOEGRAPH_NO_UNROLL
  for (unsigned row = thread_id(); row < rows; row += kMaxThreads)
    p.accepted(row) = p.is_live_first(row) ? 1 : 0;
  const unsigned reach = rows > kMaxThreads ? reach_of_parents(p, shared_reach) : 0;

  MOEGRAPH_NO_UNROLL
  for (unsigned window = 0; window < rows; window += kMaxThreads) {
    const unsigned own = window + thread_id();
    const unsigned end = window + kMaxThreads;
    const bool leads = own < rows && p.accepted(own) != 0;
    first_child[thread_id()] = kNoChild;
    __syncthreads();
    MOEGRAPH_NO_UNROLL
    for (unsigned row = own; row < rows && row < end + reach; row += kMaxThreads) {
      const unsigned place = p.matching_parent(row) - window;
      if (place < kMaxThreads) atomicMin(&first_child[place], row);
    }
    __syncthreads();
    MOEGRAPH_NO_UNROLL
    for (unsigned row = own; leads && row < end;) {
      row = first_child[row - window];
      if (row != kNoChild) p.accepted(row) = 1;
    }
    __syncthreads();
  }
}

}  // namespace

void run_on_gpu(const AcceptParams& params, Stream stream) {
  const auto rows = static_cast<int>(std::min<std::int64_t>(params.rows, kMaxThreads));
  launch_dependent("moegraph.verify", accept_kernel,
                   {.blocks = 1,
                    .threads = ceil_div(rows, kWarpSize) * kWarpSize,
                    .shared_bytes = sizeof(AcceptShared)},
                   stream, params);
}

}  // namespace moegraph::detail
