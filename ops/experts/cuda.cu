// A warp's job is a tile of outputs for a few pairs of one expert, which so share their loads. In
// the first launch the warp activates its own products. In the second, a block has all jobs of a
// tile, and sums each row's products in pick order: no atomics, and no third launch.

#include <algorithm>
#include <array>
#include <cstdint>

#include "experts/readers.cuh"
#include "moegraph/detail/launch.cuh"

namespace moegraph::detail {
namespace {

constexpr int kMostWarps = 8;
constexpr int kPairsPerChunk = 256;
constexpr int kPairsPerJob = 4;
// Jobs that activate need no other, and small blocks spread more evenly over the multiprocessors.
constexpr int kWarpsThatActivate = 2;
constexpr int kMostSharers = 16;

using Job = std::array<int, kPairsPerJob>;  // its pairs; the last one fills it up

template <std::size_t N>
MOEGRAPH_DEVICE bool is_filler(const std::array<int, N>& pairs, int n) {
  return n > 0 && select(pairs, n) == select(pairs, n - 1);
}

struct ProductLaunch {
  ProductParams p;
  int rows_per_chunk;
  int chunks;
  int sharers;  // the blocks that share out the jobs of one tile and chunk
  Divisor by_chunks, by_sharers, by_k;
};

// The block's shared memory. Pairs count from the chunk's first.
struct Chunk {
  int first_row;
  int rows;
  int pairs;
  int* experts;     // [pairs]; negative if dropped
  float* weights;   // [pairs]
  float* products;  // [pairs, columns]

  static int bytes(int pairs, int columns) { return pairs * (2 + columns) * 4; }

  // Bit i says that pair base + i, which is before `end`, has this expert.
  MOEGRAPH_DEVICE unsigned with_expert(int expert, int base, int end) const {
    const int pair = base + lane_id();
    return __ballot_sync(kFullWarp, pair < end && experts[pair] == expert);
  }

  MOEGRAPH_DEVICE int count_before(int pair, int expert) const {
    int count = 0;
    for (int base = 0; base < pair; base += kWarpSize)
      count += __popc(with_expert(expert, base, pair));
    return count;
  }

  // The expert's next pair, or `pair` again if it has no more.
  MOEGRAPH_DEVICE int next_after(int pair, int expert) const {
    for (int base = pair + 1; base < pairs; base += kWarpSize) {
      if (const unsigned found = with_expert(expert, base, pairs)) return base + lowest_bit(found);
    }
    return pair;
  }
};

template <class Reader, int N>
MOEGRAPH_DEVICE void multiply(const ProductLaunch& launch, const Tile<Reader::kColumns>& tile,
                              const Chunk& chunk, int expert, const std::array<int, N>& pairs) {
  std::array<int, N> inputs;
  MOEGRAPH_UNROLL
  for (int n = 0; n < N; ++n) {
    const int pair = chunk.first_row * launch.p.k + pairs[n];
    inputs[n] = launch.p.x_is_by_pair ? pair : launch.by_k.divide(pair);
  }
  Reader::template multiply<N>(tile, expert, inputs, [&](int n, int column, float sum) {
    if (is_filler(pairs, n)) return;
    chunk.products[select(pairs, n) * Reader::kColumns + column] =
        tile.matrices(column).biased(sum, expert, tile.output(column));
  });
}

template <int Columns>
MOEGRAPH_DEVICE void activate(const Tile<Columns>& tile, const Chunk& chunk, const Job& job) {
  const ProductParams& p = tile.p;
  const int column = lane_id() % Columns;
  const int output = tile.first_output() + column;
  __syncwarp();
  if (column >= tile.outputs() || output >= p.first().outputs) return;
  MOEGRAPH_NO_UNROLL
  for (int n = lane_id() / Columns; n < kPairsPerJob; n += kWarpSize / Columns) {
    const int pair = select(job, n);
    if (is_filler(job, n)) return;
    const float* const gate = chunk.products + pair * Columns + column;
    float hidden = p.activator.activated(*gate, sigmoid(p.activator.sigmoid_input(*gate)));
    if (p.is_gated) hidden *= p.activator.factor(gate[Columns / 2]);
    p.out.set_real(chunk.first_row * p.k + pair, output, hidden);
  }
}

// Every kPairsPerJob-th pair of an expert starts a job.
template <class Reader>
MOEGRAPH_DEVICE void run_jobs(const ProductLaunch& launch, const Tile<Reader::kColumns>& tile,
                              const Chunk& chunk, int sharer) {
  for (int pair = sharer * block_warps() + uniform(warp_id()); pair < chunk.pairs;
       pair += launch.sharers * block_warps()) {
    const int expert = uniform(chunk.experts[pair]);
    if (expert < 0 || chunk.count_before(pair, expert) % kPairsPerJob != 0) continue;
    Job job{pair, chunk.next_after(pair, expert), pair, pair};
    if (job[1] == pair) {
      multiply<Reader, 1>(launch, tile, chunk, expert, {pair});
    } else {
      MOEGRAPH_UNROLL
      for (int n = 2; n < kPairsPerJob; ++n) job[n] = chunk.next_after(job[n - 1], expert);
      multiply<Reader, kPairsPerJob>(launch, tile, chunk, expert, job);
    }
    if (launch.p.activates) activate(tile, chunk, job);
  }
}

template <int Columns>
MOEGRAPH_DEVICE void sum_picks(const Tile<Columns>& tile, const Chunk& chunk) {
  const ProductParams& p = tile.p;
  for (int at = thread_id(); at < chunk.rows * Columns; at += block_size()) {
    const int row = at / Columns;
    const int output = tile.first_output() + at % Columns;
    float sum = 0;
    int invalid = 0;
    for (int pair = row * p.k; pair < (row + 1) * p.k; ++pair) {
      const int expert = chunk.experts[pair];
      if (expert >= 0) sum += chunk.weights[pair] * chunk.products[pair * Columns + at % Columns];
      invalid += expert == ProductParams::kInvalid ? 1 : 0;
    }
    if (output < p.first().outputs) p.out.set_real(chunk.first_row + row, output, sum);
    if (output == 0 && p.invalid_ids.data != nullptr)
      p.invalid_ids(chunk.first_row + row) = invalid;
  }
}

template <class Reader>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 2)
    product_kernel(const __grid_constant__ ProductLaunch launch) {
  const ProductParams& p = launch.p;
  const int piece = launch.by_sharers.divide(block_id());
  const Tile<Reader::kColumns> tile{p, launch.by_chunks.divide(piece)};
  Chunk chunk{.first_row = (piece - tile.index * launch.chunks) * launch.rows_per_chunk};
  chunk.rows = std::min(launch.rows_per_chunk, p.rows - chunk.first_row);
  chunk.pairs = chunk.rows * p.k;
  chunk.experts = reinterpret_cast<int*>(shared_memory());
  chunk.weights = reinterpret_cast<float*>(chunk.experts + chunk.pairs);
  chunk.products = chunk.weights + chunk.pairs;

  await_earlier_kernels();
  MOEGRAPH_NO_UNROLL
  for (int pair = thread_id(); pair < chunk.pairs; pair += block_size()) {
    const int row = launch.by_k.divide(pair);
    const float weight = p.weight_of(chunk.first_row + row, pair - row * p.k);
    chunk.experts[pair] = p.expert_of(chunk.first_row + row, pair - row * p.k);
    chunk.weights[pair] = weight;
  }
  __syncthreads();
  run_jobs<Reader>(launch, tile, chunk, block_id() - piece * launch.sharers);
  if (p.activates) return;
  __syncthreads();
  sum_picks(tile, chunk);
}

template <class Reader>
void launch_product(const ProductParams& p, Stream stream) {
  const int rows_per_chunk = std::min(p.rows, kPairsPerChunk / p.k);
  const int chunks = ceil_div(p.rows, rows_per_chunk);
  const int tiles = ceil_div(p.first().outputs, Tile<Reader::kColumns>::outputs(p.is_gated));
  const int pairs = rows_per_chunk * p.k;
  const int warps = std::min(pairs, p.activates ? kWarpsThatActivate : kMostWarps);
  const int sharers = p.activates ? std::min(ceil_div(pairs, warps), kMostSharers) : 1;
  launch_dependent("moegraph.experts", product_kernel<Reader>,
                   {.blocks = std::int64_t{tiles} * chunks * sharers,
                    .threads = warps * kWarpSize,
                    .shared_bytes = Chunk::bytes(pairs, Reader::kColumns)},
                   stream,
                   ProductLaunch{p, rows_per_chunk, chunks, sharers, Divisor(chunks),
                                 Divisor(sharers), Divisor(p.k)});
}

bool is_aligned(const Cube& cube, std::int64_t strides) {
  return (reinterpret_cast<std::intptr_t>(cube.data) | cube.expert_stride | strides) % 16 == 0;
}

bool suits_row_reader(const ProductParams& p) {
  return std::all_of(
      p.matrices.begin(), p.matrices.begin() + (p.is_gated ? 2 : 1), [](const Matrices& m) {
        return m.has_contiguous_rows && is_aligned(m.weights, m.weights.row_stride | m.row_bytes);
      });
}

// It has no partial tiles.
bool suits_column_reader(const ProductParams& p, int outputs_per_tile) {
  const auto suits = [&](const Cube& cube, int elements_apart) {
    return cube.row_stride == std::int64_t{elements_apart} * size_of(p.x.dtype) &&
           is_aligned(cube, cube.column_stride);
  };
  if (p.first().outputs % outputs_per_tile != 0) return false;
  if (p.is_interleaved) return suits(p.first().weights, 2);
  return suits(p.first().weights, 1) && (!p.is_gated || suits(p.matrices[1].weights, 1));
}

constexpr int kDequantizeThreads = 256;

// A block takes a row of weights at a time.
template <Format F>
__global__ void __launch_bounds__(kDequantizeThreads)
    dequantize_kernel(const __grid_constant__ DequantizeParams p) {
  await_earlier_kernels();
  for (int expert = 0; expert < p.matrices.experts; ++expert) {
    for (int word = thread_id(); word < p.words(); word += block_size()) {
      p.write_word<F>(expert, block_id(), word);
    }
  }
}

}  // namespace

void run_on_gpu(const ProductParams& p, Stream stream) {
  const bool has_wide_x = has_wide_rows(p.x, p.first().inputs);
  const bool by_rows = has_wide_x && suits_row_reader(p);
  with_format(p.first().format, [&]<Format W> {
    if constexpr (is_quantized(W)) {
      if (by_rows && p.x.dtype == DType::kBFloat16) {
        return launch_product<RowReader<W, Format::kBFloat16>>(p, stream);
      }
      if (by_rows && p.x.dtype == DType::kFloat16) {
        return launch_product<RowReader<W, Format::kFloat16>>(p, stream);
      }
    } else {
      if (by_rows) return launch_product<RowReader<W, W>>(p, stream);
      const int outputs_per_tile = Tile<ColumnReader<W>::kColumns>::outputs(p.is_gated);
      if (has_wide_x && suits_column_reader(p, outputs_per_tile)) {
        return launch_product<ColumnReader<W>>(p, stream);
      }
    }
    launch_product<WordReader<W>>(p, stream);
  });
}

void run_on_gpu(const DequantizeParams& p, Stream stream) {
  with_format(p.matrices.format, [&]<Format F> {
    if constexpr (is_quantized(F)) {
      launch_dependent("moegraph.dequantize", dequantize_kernel<F>,
                       {.blocks = p.matrices.outputs,
                        .threads = std::min(round_up(p.words(), kWarpSize), kDequantizeThreads)},
                       stream, p);
    }
  });
}

}  // namespace moegraph::detail
