#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "common/packed.cuh"
#include "common/tuning.h"
#include "dispatch/params.h"
#include "moegraph/detail/launch.cuh"

namespace moegraph::detail {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kPicksInFlight = 8;

// A warp takes one piece of a row at a time: 32 items, one a lane. `make(row, item)` returns where
// an item goes and its value. The whole warp calls it: lanes past the row's end repeat its last.
// Counts are unsigned, since signed ones take several instructions more to divide.
template <class Make>
MOEGRAPH_DEVICE void for_each_item(std::uint64_t rows, std::uint64_t items, const Make& make) {
  const std::uint64_t pieces = (items + kWarpSize - 1) / kWarpSize;
  const unsigned warps = gridDim.x * kWarps;
  std::uint64_t piece = static_cast<unsigned>(block_id() * kWarps + uniform(warp_id()));
  await_earlier_kernels();
  for (; piece < rows * pieces; piece += warps) {
    const std::uint64_t row = piece / pieces;
    const std::uint64_t item = (piece - row * pieces) * kWarpSize + lane_id();
    const auto [target, value] = make(row, std::min(item, items - 1));
    if (item < items) *target = value;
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
  for_each_item(p.slots, p.width * p.element_bytes / kWordBytes,
                [&](std::int64_t slot, std::int64_t word) {
                  const std::int64_t row = p.source_of(slot);
                  return std::pair{word_at(p.out.layout, slot, word),
                                   row < 0 ? Word{} : *word_at(p.x.layout, row, word)};
                });
}

template <class T>
MOEGRAPH_DEVICE std::array<float, 1> floats_of(T element) {
  return {to_float(element)};
}

template <class T>
MOEGRAPH_DEVICE auto floats_of(const Packet<4>& bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<std::array<float, 4>>(bits);
  } else {
    return Packed<8>{bits}.unpack(std::is_same_v<T, Float16> ? DType::kFloat16 : DType::kBFloat16);
  }
}

// An item is N elements: 16 bytes where rows allow it, else one element. The bounds leave registers
// for all the loads; without them the compiler saves some, and keeps two in flight.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, 6)
    combine_kernel(const __grid_constant__ CombineParams p) {
  struct alignas(N * sizeof(T)) Item {
    std::array<T, N> elements;
  };
  using Bits = std::conditional_t<N == 1, T, Packet<4>>;
  const auto item_at = [](const AnyStrided& tensor, std::int64_t row, std::int64_t item) {
    return reinterpret_cast<Item*>(N > 1 ? tensor.address<T>(row) + item * N
                                         : tensor.address<T>(row, item));
  };
  for_each_item(
      p.rows, static_cast<std::uint64_t>(p.width) / N, [&](std::int64_t row, std::int64_t item) {
        const auto* column = reinterpret_cast<const char*>(item_at(p.y, 0, item));
        std::array<float, N> sums{};
        MOEGRAPH_NO_UNROLL
        for (int base = 0; base < p.k; base += kPicksInFlight) {
          // Lanes look a pick up each. A dropped one adds 0 times 0, which changes no sum.
          const int own_pick = base + lane_id() % kPicksInFlight;
          const std::int64_t slot = own_pick < p.k ? p.source_of(row, own_pick) : -1;
          const float given = own_pick < p.k ? p.weights(row, own_pick) : 0.0F;
          const unsigned kept = __ballot_sync(kFullWarp, slot >= 0);
          const std::int64_t own_offset = slot * p.y.layout.row_stride * std::int64_t{sizeof(T)};
          std::array<Bits, kPicksInFlight> loaded{};
          MOEGRAPH_UNROLL
          for (int pick = 0; pick < kPicksInFlight; ++pick) {
            const std::int64_t offset = __shfl_sync(kFullWarp, own_offset, pick);
            if ((kept >> pick & 1U) != 0)
              loaded[pick] = *reinterpret_cast<const Bits*>(column + offset);
          }
          MOEGRAPH_UNROLL
          for (int pick = 0; pick < kPicksInFlight; ++pick) {
            const float weight = __shfl_sync(kFullWarp, slot < 0 ? 0.0F : given, pick);
            const std::array<float, N> values = floats_of<T>(loaded[pick]);
            MOEGRAPH_UNROLL
            for (int i = 0; i < N; ++i) sums[i] += weight * values[i];
          }
        }
        Item rounded;
        MOEGRAPH_UNROLL
        for (int i = 0; i < N; ++i) rounded.elements[i] = from_float<T>(sums[i]);
        return std::pair{item_at(p.out, row, item), rounded};
      });
}

}  // namespace

void run_on_gpu(const DispatchParams& params, Stream stream) {
  const bool wide =
      has_wide_rows(params.x, params.width) && has_wide_rows(params.out, params.width);
  const std::int64_t words = params.width * params.element_bytes / (wide ? 16 : 1);
  launch_dependent("moegraph.dispatch", wide ? dispatch_kernel<uint4> : dispatch_kernel<char>,
                   shape_for(params.slots, words, stream), stream, params);
}

void run_on_gpu(const CombineParams& params, Stream stream) {
  const bool wide =
      has_wide_rows(params.y, params.width) && has_wide_rows(params.out, params.width);
  with_float_type(params.y.dtype, [&]<class T>(T) {
    constexpr int kWide = 16 / sizeof(T);
    launch_dependent("moegraph.combine", wide ? combine_kernel<T, kWide> : combine_kernel<T, 1>,
                     shape_for(params.rows, params.width / (wide ? kWide : 1), stream), stream,
                     params);
  });
}

}  // namespace moegraph::detail
