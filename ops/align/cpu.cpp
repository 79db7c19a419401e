#include <algorithm>
#include <utility>

#include "align/params.h"

namespace moegraph::detail {
namespace {

constexpr int kPairsPerThread = 8192;

std::int32_t* counts_of(const AlignParams& p, int chunk) {
  return p.chunk_counts + std::ptrdiff_t{chunk} * p.columns();
}

template <class Visit>
void for_each_pair(const AlignParams& p, const Threads& threads, int chunks, const Visit& visit) {
  threads.parallel_for(chunks, 1, [&](std::int64_t begin, std::int64_t end) {
    const AlignParams local = p;  // stores through int pointers cannot alias a copy on the stack
    for (auto chunk = static_cast<int>(begin); chunk < end; ++chunk) {
      std::int32_t* counts = counts_of(local, chunk);
      const int end_row = local.first_row_of(chunk + 1, chunks);
      for (int row = local.first_row_of(chunk, chunks); row < end_row; ++row) {
        for (int pick = 0; pick < local.k; ++pick) visit(local, counts, row, pick);
      }
    }
  });
}

void fill(Strided<std::int32_t> out, std::int64_t begin, std::int64_t end, std::int32_t value) {
  for (std::int64_t i = begin; i < end; ++i) out(i) = value;
}

// Turns each chunk's counts into its cursors, and writes all that is not a pair.
void lay_out(const AlignParams& params, int chunks) {
  const AlignParams p = params;
  int start = 0;
  int block = 0;
  for (int column = 0; column < p.columns(); ++column) {
    const int first = p.is_listed(column) ? start : 0;
    int count = 0;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      count += std::exchange(counts_of(p, chunk)[column], first + count);
    }
    p.write_summary(column, count, start);
    if (!p.is_listed(column)) continue;
    for (const int end = start + count; start < end; start += p.block_size) {
      p.block_experts(block++) = column == p.dropped_bin() ? -1 : column;
    }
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
  for_each_pair(params, threads, chunks,
                [](const AlignParams& p, std::int32_t* counts, int row, int pick) {
                  const auto [bin, invalid] = p.classify(row, pick);
                  ++counts[bin];
                  if (invalid) ++counts[p.invalid_column()];
                });
  lay_out(params, chunks);
  for_each_pair(params, threads, chunks,
                [](const AlignParams& p, std::int32_t* cursors, int row, int pick) {
                  const int bin = p.classify(row, pick).bin;
                  const int slot = cursors[bin]++;
                  p.slots(row, pick) = bin == p.dropped_bin() ? -1 : slot;
                  if (p.is_listed(bin)) p.sorted_ids(slot) = row * p.k + pick;
                });
}

}  // namespace moegraph::detail
