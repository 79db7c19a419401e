#include <type_traits>

#include "align/chunk.cuh"
#include "gate/rows.cuh"
#include "moegraph/detail/launch.cuh"
#include "route/plan.h"

namespace moegraph::detail {
namespace {

// A block gates the rows of its own chunk, so the ids need a block barrier at most.

struct DenseRoute {
  GateLaunch gate;
  AlignLaunch<DenseAlign> align;
  int scratch_offset;
};

template <class Rows>
__global__ void __launch_bounds__(kAlignMaxWarps* kWarpSize, 1)
    route_kernel(const __grid_constant__ DenseRoute call) {
  const DenseGate& gate = call.gate.dense;
  const int warp = uniform(warp_id());
  const int begin = block_id() * gate.rows_per_block;
  const int end = std::min(begin + gate.rows_per_block, gate.rows);
  const int first_row = begin + warp * Rows::kRows;
  await_earlier_kernels();

  OwnPick own;
  if (first_row < end) {
    own = Rows::gate(
        call.gate, first_row, end,
        reinterpret_cast<Key*>(shared_memory()) + call.scratch_offset + warp * kPoppedWords);
  }
  const AlignChunk chunk(call.align, warp);
  chunk.clear_counts();
  chunk.fill_outputs();
  LanePair pair;
  if (own.row >= 0)
    pair = {own.row, own.pick, call.align.params.classify_id(own.id, own.padded).bin};
  __syncthreads();
  chunk.run_first_launch(pair);
}

template <class Rows>
constexpr bool kHasGeneralKernel = true;
template <int N, int Rows>
constexpr bool kHasGeneralKernel<RegisterRows<N, Rows>> = Rows == general_rows_per_warp(N);

struct GeneralRoute {
  GateLaunch gate;
  AlignLaunch<AlignParams> align;
  int gating_warps;
};

template <class Rows>
__global__ void __launch_bounds__(kAlignMaxWarps* kWarpSize, 1)
    general_route_kernel(const __grid_constant__ GeneralRoute call) {
  const int warp = uniform(warp_id());
  const AlignChunk chunk(call.align, warp);
  Key* scratch = reinterpret_cast<Key*>(shared_memory()) + warp * call.gate.words_per_warp;
  const unsigned end = warp < call.gating_warps ? chunk.end_row() : 0;
  await_earlier_kernels();
  MOEGRAPH_NO_UNROLL
  for (unsigned row = chunk.begin_row() + warp * Rows::kRows; row < end;
       row += call.gating_warps * Rows::kRows) {
    if constexpr (std::is_same_v<Rows, SharedRow>) {
      Rows::gate(call.gate.params, row, scratch);
    } else {
      Rows::gate(call.gate, static_cast<int>(row), static_cast<int>(end), scratch);
    }
  }
  __syncthreads();
  chunk.clear_counts();
  chunk.fill_outputs();
  __syncthreads();
  chunk.run_first_launch(chunk.read_pair());
}

}  // namespace

void run_on_gpu(const RouteParams& params, Stream stream) {
  const RoutePlan plan = plan_route(params, gpu_traits(stream.device().index), current_tuning());
  const GateLaunch gate(params.gate, plan.gate, plan.align.rows_per_chunk);
  const auto start = [&](auto kernel, const auto& call) {
    launch_dependent("moegraph.route", kernel, plan.shape(params), stream, call);
  };
  with_rows(plan.gate, [&]<class Rows>(std::type_identity<Rows>) {
    constexpr bool kInRegisters = !std::is_same_v<Rows, SharedRow>;
    if constexpr (kInRegisters) {
      if (plan.keeps_ids) {
        return start(
            route_kernel<Rows>,
            DenseRoute{gate, {plan.align, dense_align(params.align)}, plan.scratch_offset(params)});
      }
    }
    if constexpr (kHasGeneralKernel<Rows>) {
      start(general_route_kernel<Rows>,
            GeneralRoute{gate, {plan.align, params.align}, plan.gating_warps});
    }
  });
  finish_align(params.align, plan.finish, stream);
}

}  // namespace moegraph::detail
