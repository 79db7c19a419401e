#include <algorithm>

#include "moegraph/detail/launch.cuh"
#include "moegraph/detail/simt.cuh"
#include "staging/transfer.h"

namespace moegraph::detail {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 8;  // fills it; larger tensors are strided over

struct StagingParams {
  Transfer transfers[kMaxTransfers];
  int first_block[kMaxTransfers + 1];
};

template <class Unit>
MOEGRAPH_DEVICE void move_units(const Transfer& transfer, Unit fill, std::int64_t first,
                                std::int64_t step) {
  auto* dense = reinterpret_cast<Unit*>(transfer.dense);
  for (std::int64_t unit = first; unit < transfer.total; unit += step) {
    if (unit >= transfer.copied) {
      dense[unit] = fill;
    } else if (transfer.to_dense) {
      dense[unit] = *reinterpret_cast<const Unit*>(transfer.strided_unit(unit));
    } else {
      *reinterpret_cast<Unit*>(transfer.strided_unit(unit)) = dense[unit];
    }
  }
}

// Without __grid_constant__, indexing the parameters would copy them to each thread's stack.
__global__ void staging_kernel(const __grid_constant__ StagingParams params) {
  int index = 0;
  while (block_id() >= params.first_block[index + 1]) ++index;
  const Transfer& transfer = params.transfers[index];
  const int begin = params.first_block[index];
  const std::int64_t first = std::int64_t{block_id() - begin} * kThreads + thread_id();
  const std::int64_t step = std::int64_t{params.first_block[index + 1] - begin} * kThreads;

  const std::uint64_t fill = transfer.fill.low;
  switch (transfer.unit_bytes) {
    case 1:
      return move_units(transfer, static_cast<std::uint8_t>(fill), first, step);
    case 2:
      return move_units(transfer, static_cast<std::uint16_t>(fill), first, step);
    case 4:
      return move_units(transfer, static_cast<std::uint32_t>(fill), first, step);
    case 8:
      return move_units(transfer, fill, first, step);
    default:
      return move_units(transfer, transfer.fill, first, step);
  }
}

}  // namespace

void transfer_on_gpu(std::span<const Transfer> transfers, Stream stream) {
  const std::int64_t most_blocks =
      std::int64_t{gpu_traits(stream.device().index).multiprocessors} * kBlocksPerMultiprocessor;
  StagingParams params{};
  int blocks = 0;
  for (std::size_t i = 0; i < transfers.size(); ++i) {
    params.transfers[i] = transfers[i];
    blocks += static_cast<int>(
        std::min(ceil_div<std::int64_t>(transfers[i].total, kThreads), most_blocks));
    params.first_block[i + 1] = blocks;
  }
  launch("moegraph::stage", staging_kernel, {.blocks = blocks, .threads = kThreads}, stream,
         params);
}

}  // namespace moegraph::detail
