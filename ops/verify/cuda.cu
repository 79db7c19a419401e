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

// For several windows: clears `accepted`, and finds how far a child stands behind its parent at
// most, which keeps the search for a window's children short.
MOEGRAPH_DEVICE unsigned prepare_windows(const AcceptParams& p, unsigned& shared_reach) {
  if (thread_id() == 0) shared_reach = 0;
  __syncthreads();
  unsigned reach = 0;
  MOEGRAPH_NO_UNROLL
  for (unsigned row = thread_id(); row < p.rows; row += kMaxThreads) {
    p.accepted(row) = 0;
    const int parent = p.drafts.parent_of(row);
    if (parent >= 0) reach = std::max(reach, row - parent);
  }
  atomicMax(&shared_reach, reach);
  __syncthreads();
  return shared_reach;
}

MOEGRAPH_DEVICE void accept_window(const AcceptParams& p, unsigned window, unsigned reach,
                                   unsigned* first_child) {
  const auto offer = [&](unsigned row, int parent) {
    const unsigned place = parent - window;
    if (place < kMaxThreads) atomicMin(&first_child[place], row);
  };
  const unsigned own = window + thread_id();
  const unsigned end = window + kMaxThreads;
  first_child[thread_id()] = kNoChild;
  __syncthreads();
  bool leads = false;
  if (own < p.rows) {
    const int parent = p.matching_parent(own);
    leads = parent == DraftTree::kFirst || (window > 0 && p.accepted(own) != 0);
    p.accepted(own) = leads ? 1 : 0;
    offer(own, parent);
  }
  MOEGRAPH_NO_UNROLL
  for (unsigned row = own + kMaxThreads; reach > 0 && row < std::min(p.rows, end + reach);
       row += kMaxThreads) {
    offer(row, p.matching_parent(row));
  }
  __syncthreads();
  if (!leads) return;
  MOEGRAPH_NO_UNROLL
  for (unsigned row = first_child[thread_id()]; row != kNoChild; row = first_child[row - window]) {
    p.accepted(row) = 1;
    if (reach > 0 && row >= end) break;
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    accept_kernel(const __grid_constant__ AcceptParams p) {
  AcceptShared& shared = *reinterpret_cast<AcceptShared*>(shared_memory());
  await_earlier_kernels();
  if (p.rows <= kMaxThreads) return accept_window(p, 0, 0, shared.first_child.data());
  const unsigned reach = prepare_windows(p, shared.reach);
  MOEGRAPH_NO_UNROLL
  for (unsigned window = 0; window < p.rows; window += kMaxThreads) {
    accept_window(p, window, reach, shared.first_child.data());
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
