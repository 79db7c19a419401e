#pragma once

#include <cstdint>

#include "sample/cuda/tiles.cuh"

namespace moegraph::detail {

// Writes the prefix as a packed mask. Only the tiles that reach it are read again.
MOEGRAPH_OUT_OF_LINE static void write_kept_words(Logits logits, Cluster cluster, Rank last) {
  constexpr int kWordsOfATile = kTileSize / kTokensPerWord;
  constexpr int kRunsOfAWord = kTokensPerWord / kRunSize;
  const Strided<std::uint32_t>& kept = logits.params().kept;
  const int words = ceil_div(logits.size(), kTokensPerWord);
  const bool keeps_any = last != kBeforeAll;  // else there may be no table of tiles
  MOEGRAPH_NO_UNROLL
  for (int word = cluster.rank() * block_size() + thread_id(); word < words;
       word += cluster.size * block_size()) {
    if (!keeps_any || rank_of_tile(word / kWordsOfATile) < last) kept(logits.row(), word) = 0;
  }
  if (!keeps_any) return;

  const RunPrefix prefix = RunPrefix::of(last);
  __syncthreads();
  for_each_tile<2>(logits, cluster, last, [&](int tile, const auto& opened) {
    const int token = run_in(tile);
    const Run run = prefix.cut(token, opened.values());
    std::uint32_t bits = 0;
    MOEGRAPH_UNROLL
    for (int i = 0; i < kRunSize; ++i) bits |= run[i] != -kInfinity ? 1U << i : 0;
    bits <<= token % kTokensPerWord;
    MOEGRAPH_UNROLL
    for (int step = 1; step < kRunsOfAWord; step *= 2)
      bits |= __shfl_xor_sync(kFullWarp, bits, step);
    if (token % kTokensPerWord == 0 && token < logits.size())
      kept(logits.row(), token / kTokensPerWord) = bits;
  });
  __syncthreads();
}

}  // namespace moegraph::detail
