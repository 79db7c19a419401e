#include <algorithm>
#include <utility>

#include "align/params.h"

namespace moegraph::detail {
namespace {

constexpr int kPairsPerThread = 8192;

std::int32_t* counts_of(const AlignParams& p, int chunk) {
  return p.chunk_counts + std::ptrdiff_t{chunk} * p.columns();
}

// The passes take the parameters by value, so that their stores cannot alias them.
template <class Pass>
void for_each_chunk(const AlignParams& p, const Threads& threads, int chunks, const Pass& pass) {
  const auto run = [&](std::int64_t begin, std::int64_t end) {
    for (auto chunk = static_cast<int>(begin); chunk < end; ++chunk) {
      pass(p, counts_of(p, chunk), p.first_row_of(chunk, chunks),
           p.first_row_of(chunk + 1, chunks));
    }
  };
  if (chunks == 1) return run(0, 1);
  threads.parallel_for(chunks, 1, run);
}

// Leaves each pair's bin in `slots`.
template <bool PlainIds>
void count_pairs(AlignParams p, std::int32_t* counts, int begin, int end) {
  if constexpr (PlainIds) {
    // They are so already. Saying it lets the compiler take these tests out of the loop.
    p.ids.dtype = DType::kInt32;
    p.expert_map.layout.data = nullptr;
  }
  int dropped = 0;
  int invalid_ids = 0;
  for (int row = begin; row < end; ++row) {
    if (p.mask.padded(row)) {
      for (int pick = 0; pick < p.k; ++pick) p.slots(row, pick) = p.dropped_bin;
      dropped += p.k;
      continue;
    }
    for (int pick = 0; pick < p.k; ++pick) {
      const auto [bin, invalid] = p.classify_id(p.ids.integer(row, pick), false);
      p.slots(row, pick) = bin;
      ++counts[bin];
      invalid_ids += invalid ? 1 : 0;
    }
  }
  counts[p.dropped_bin] += dropped;
  counts[p.invalid_column()] = invalid_ids;
}

void place_pairs(AlignParams p, std::int32_t* cursors, int begin, int end) {
  for (int row = begin; row < end; ++row) {
    for (int pick = 0; pick < p.k; ++pick) {
      const int bin = p.slots(row, pick);
      const int slot = cursors[bin]++;
      p.slots(row, pick) = bin == p.dropped_bin ? -1 : slot;
      if (bin != p.dropped_bin || p.keep_dropped) p.sorted_ids(slot) = row * p.k + pick;
    }
  }
}

void fill(Strided<std::int32_t> out, std::int64_t begin, std::int64_t end, std::int32_t value) {
  for (std::int64_t i = begin; i < end; ++i) out(i) = value;
}

// Turns each chunk's counts into its cursors, and writes all that is not a pair.
void lay_out(AlignParams p, int chunks) {
  int start = 0;
  int block = 0;
  for (int column = 0; column < p.columns(); ++column) {
    const int first = p.is_listed(column) ? start : 0;
    int count = 0;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      count += std::exchange(counts_of(p, chunk)[column], first + count);
    }
    if (count == 0) {  // as most are, in a decode step
      p.write_summary(column, 0, 0, start);
      continue;
    }
    const int first_block = block;
    int end = start;
    for (; p.is_listed(column) && end < start + count; end += p.block_size) {
      p.block_experts(block++) = p.label_of(column);
    }
    p.write_summary(column, count, block - first_block, std::exchange(start, end));
  }
  fill(p.block_experts, block, p.blocks_size, p.unused_block);
  // One sweep costs less than a short one behind each expert.
  fill(p.sorted_ids, 0, p.sorted_size, p.pairs());
}

}  // namespace

void run_on_cpu(const AlignParams& params, const Threads& threads) {
  const int chunks = std::clamp(params.pairs() / kPairsPerThread, 1,
                                std::min(threads.count(), max_align_chunks(params.experts)));
  std::fill_n(params.chunk_counts, chunks * params.columns(), 0);
  const bool plain_ids = params.ids.dtype == DType::kInt32 && !params.expert_map;
  for_each_chunk(params, threads, chunks, plain_ids ? count_pairs<true> : count_pairs<false>);
  lay_out(params, chunks);
  for_each_chunk(params, threads, chunks, place_pairs);
}

}  // namespace moegraph::detail
