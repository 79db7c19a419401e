#include <algorithm>
#include <array>
#include <cstdint>

#include "common/run.cuh"
#include "common/tuning.h"
#include "dispatch/params.h"
#include "moegraph/detail/launch.cuh"

namespace moegraph::detail {
namespace {

constexpr int kThreads = 256;
constexpr int kCombineRun = 8;

// A warp takes one piece of a row at a time: 32 items, one a lane.
template <class Visit>
MOEGRAPH_DEVICE void for_each_item(std::int64_t rows, std::int64_t items, const Visit& visit) {
  const auto pieces = ceil_div<std::int64_t>(items, kWarpSize);
  const std::int64_t warps = grid_threads() / kWarpSize;
  for (std::int64_t piece = grid_thread_id() / kWarpSize; piece < rows * pieces; piece += warps) {
    const std::int64_t item = piece % pieces * kWarpSize + lane_id();
    if (item < items) visit(piece / pieces, item);
  }
}

LaunchShape shape_for(std::int64_t rows, std::int64_t items, Stream stream) {
  const std::int64_t threads = rows * round_up<std::int64_t>(items, kWarpSize);
  const int most = gpu_traits(stream.device().index).multiprocessors *
                   current_tuning().move_blocks_per_multiprocessor;
  return {.blocks = std::min<std::int64_t>(ceil_div<std::int64_t>(threads, kThreads), most),
          .threads = kThreads};
}

// Moves `Word`s: 16 bytes where rows allow it, else single bytes.
template <class Word>
__global__ void __launch_bounds__(kThreads)
    dispatch_kernel(const __grid_constant__ DispatchParams p) {
  constexpr std::int64_t kWordBytes = sizeof(Word);
  const auto word_at = [&](const Strided<char>& tensor, std::int64_t row, std::int64_t word) {
    const std::int64_t byte = word * kWordBytes;
    const std::int64_t in_row =
        kWordBytes > 1
            ? byte
            : tensor.offset(0, byte / p.element_bytes) * p.element_bytes + byte % p.element_bytes;
    return reinterpret_cast<Word*>(tensor.data + row * tensor.row_stride * p.element_bytes +
                                   in_row);
  };
  for_each_item(
      p.slots, p.width * p.element_bytes / kWordBytes, [&](std::int64_t slot, std::int64_t word) {
        const std::int64_t row = p.source_of(slot);
        *word_at(p.out.layout, slot, word) = row < 0 ? Word{} : *word_at(p.x.layout, row, word);
      });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const __grid_constant__ CombineParams p) {
  for_each_item(p.rows, ceil_div<std::int64_t>(p.width, kCombineRun),
                [&](std::int64_t row, std::int64_t item) {
                  const std::int64_t first = item * kCombineRun;
                  std::array<float, kCombineRun> sums{};
                  Run<T, kCombineRun> run;
                  for (int pick = 0; pick < p.k; ++pick) {
                    const std::int64_t slot = p.source_of(row, pick);
                    if (slot < 0) continue;
                    run.load(p.y.address<T>(slot), p.y.layout.column_stride, first, p.width);
                    const std::array<float, kCombineRun> values = run.values();
                    const float weight = p.weights(row, pick);
                    MOEGRAPH_UNROLL
                    for (int i = 0; i < kCombineRun; ++i) sums[i] += weight * values[i];
                  }
                  std::array<T, kCombineRun> rounded;
                  MOEGRAPH_UNROLL
                  for (int i = 0; i < kCombineRun; ++i) rounded[i] = from_float<T>(sums[i]);
                  Run<T, kCombineRun>::store(rounded, p.out.address<T>(row),
                                             p.out.layout.column_stride, first, p.width);
                });
}

bool has_wide_rows(const Strided<char>& tensor, const DispatchParams& p) {
  const auto address = reinterpret_cast<std::intptr_t>(tensor.data);
  const std::int64_t bytes =
      address | (tensor.row_stride * p.element_bytes) | (p.width * p.element_bytes);
  return tensor.column_stride == 1 && bytes % 16 == 0;
}

}  // namespace

void run_on_gpu(const DispatchParams& params, Stream stream) {
  const bool wide =
      has_wide_rows(params.x.layout, params) && has_wide_rows(params.out.layout, params);
  const std::int64_t words = params.width * params.element_bytes / (wide ? 16 : 1);
  launch("moegraph.dispatch", wide ? dispatch_kernel<uint4> : dispatch_kernel<char>,
         shape_for(params.slots, words, stream), stream, params);
}

void run_on_gpu(const CombineParams& params, Stream stream) {
  const LaunchShape shape =
      shape_for(params.rows, ceil_div<std::int64_t>(params.width, kCombineRun), stream);
  with_float_type(params.y.dtype, [&](auto element) {
    launch("moegraph.combine", combine_kernel<decltype(element)>, shape, stream, params);
  });
}

}  // namespace moegraph::detail
