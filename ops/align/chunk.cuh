#pragma once

// Alignment as device functions, for its own kernels and for route's.

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "align/chunk_counts.cuh"
#include "align/plan.h"
#include "common/packed.cuh"

namespace moegraph::detail {

// A lane's pair. Within a chunk they ascend by warp, then by round, then by lane.
struct LanePair {
  static constexpr int kAbsent = -1;

  int row = 0;
  int pick = 0;
  int bin = kAbsent;
  bool invalid = false;
};

// A block's chunk. Each pair warp owns a run of its pairs, and a count for each column in shared
// memory. Atomics only count; a pair's place comes from scans and from its lane, so the order is
// stable.
//
// A DenseAlign also promises that no thread has a second pair or column. Without those loops, the
// compiler prepares nothing for rounds that never come.
template <class Params>
class AlignChunk {
 public:
  MOEGRAPH_DEVICE AlignChunk(const AlignLaunch<Params>& call, int warp)
      : p_(call.params),
        plan_(call.plan),
        warp_(warp),
        has_pairs_(warp_ < plan_.pair_warps),
        has_columns_(warp_ >= plan_.first_column_warp),
        first_column_(thread_id() - plan_.first_column_warp * kWarpSize) {}

  // A last chunk may begin past the rows. Sums near 2^31 are why these are unsigned.
  MOEGRAPH_DEVICE unsigned begin_row() const {
    return static_cast<unsigned>(plan_.rows_per_chunk) * block_id();
  }
  MOEGRAPH_DEVICE unsigned end_row() const {
    return std::min<unsigned>(begin_row() + plan_.rows_per_chunk, p_.rows);
  }

  // A block barrier must come between this and the counting.
  MOEGRAPH_DEVICE void clear_counts() const {
    if (!has_columns_) return;
    MOEGRAPH_NO_UNROLL
    for (int i = first_column_; i < plan_.count_vectors * p_.columns(); i += plan_.column_threads())
      cells()[i] = {};
  }

  // Fills everything: pairs overwrite their slots after a barrier or a launch. These stores wait
  // for no count.
  MOEGRAPH_DEVICE void fill_outputs() const {
    if (!has_columns_) return;
    const int threads = plan_.chunks * plan_.column_threads();
    const int own = block_id() * plan_.column_threads() + first_column_;
    Size filled = 0;
    if constexpr (kOneRound) {
      const auto filler = static_cast<std::uint32_t>(p_.pairs());
      filled = p_.sorted_size & -4;
      MOEGRAPH_NO_UNROLL
      for (int i = 4 * own; i < filled; i += 4 * threads) {
        reinterpret_cast<Packet<4>&>(p_.sorted_ids(i)) = {{filler, filler, filler, filler}};
      }
    }
    MOEGRAPH_NO_UNROLL
    for (Size i = filled + own; i < p_.sorted_size; i += threads) p_.sorted_ids(i) = p_.pairs();
    MOEGRAPH_NO_UNROLL
    for (Size i = own; i < p_.blocks_size; i += threads) p_.block_experts(i) = p_.unused_block;
  }

  // This lane's pair of the round that starts `offset` pairs into its warp's run.
  MOEGRAPH_DEVICE LanePair read_pair(int offset = 0) const {
    if (!has_pairs_) return {};
    const int in_chunk =
        kOneRound ? thread_id() : warp_ * plan_.pairs_per_warp + offset + lane_id();
    const int rows = plan_.k.divide(in_chunk);
    if (begin_row() + rows >= end_row()) return {};
    const auto row = static_cast<int>(begin_row() + rows);
    const int pick = in_chunk - rows * p_.k;
    const auto [bin, invalid] = p_.classify(row, pick);
    return {row, pick, bin, invalid};
  }

  // `first` is this lane's pair of the first round.
  MOEGRAPH_DEVICE void run_first_launch(const LanePair& first) const {
    count(first);
    if (plan_.meeting != AlignPlan::kNone) {
      for_each_column([&](int column) { chunk_counts().publish(column, scan_warps(column)); });
      if (plan_.meeting == AlignPlan::kAtSecondLaunch) return;
      Cluster{plan_.chunks}.sync();
    }
    lay_out_and_place(first, [&](int column) {
      if (plan_.meeting == AlignPlan::kNone) return ColumnCounts{0, scan_warps(column)};
      return chunk_counts().template over_chunks<1>(column);
    });
  }

  // Counting again is cheaper than keeping every warp's counts in global memory.
  MOEGRAPH_DEVICE void run_second_launch(const LanePair& first) const {
    ColumnCounts early{};
    const auto over_chunks = [&](int column) {
      return chunk_counts().template over_chunks<kMaxAlignChunks / kChunksPerVector>(column);
    };
    if (kOneRound) for_each_column([&](int column) { early = over_chunks(column); });
    count(first);
    lay_out_and_place(first, [&](int column) {
      scan_warps(column);
      return kOneRound ? early : over_chunks(column);
    });
  }

 private:
  static constexpr bool kOneRound = std::is_same_v<Params, DenseAlign>;
  using Size = decltype(Params::sorted_size);
  using Cells = Packet<kWarpsPerVector>;

  MOEGRAPH_DEVICE ChunkCounts chunk_counts() const {
    return {plan_, p_.chunk_counts, p_.columns()};
  }

  // Shared memory holds a word for each warp, the cells, and where this chunk starts in each
  // column.
  MOEGRAPH_DEVICE static int* warp_totals() { return reinterpret_cast<int*>(shared_memory()); }
  MOEGRAPH_DEVICE static Cells* cells() {
    return reinterpret_cast<Cells*>(warp_totals() + kWarpSize);
  }
  MOEGRAPH_DEVICE int* starts() const {
    return reinterpret_cast<int*>(cells() + plan_.count_vectors * p_.columns());
  }
  MOEGRAPH_DEVICE std::uint32_t& own_cell(int column) const {
    return cells()[warp_id() / kWarpsPerVector * p_.columns() + column]
        .words[warp_id() % kWarpsPerVector];
  }

  template <class Visit>
  MOEGRAPH_DEVICE void for_each_column(const Visit& visit) const {
    if (!has_columns_) return;
    MOEGRAPH_NO_UNROLL
    for (int column = first_column_; column < p_.columns(); column += plan_.column_threads()) {
      visit(column);
      if (kOneRound) break;
    }
  }

  MOEGRAPH_DEVICE void count(LanePair pair) const {
    MOEGRAPH_NO_UNROLL
    for (int offset = kWarpSize; pair.bin != LanePair::kAbsent; offset += kWarpSize) {
      atomicAdd(&own_cell(pair.bin), 1U);
      if (pair.invalid) atomicAdd(&own_cell(p_.invalid_column()), 1U);
      if (kOneRound || offset >= plan_.pairs_per_warp) break;
      pair = read_pair(offset);
    }
    __syncthreads();
  }

  // Turns each warp's count into that of the warps before it, and returns the chunk's.
  MOEGRAPH_DEVICE int scan_warps(int column) const {
    std::uint32_t count = 0;
    MOEGRAPH_UNROLL
    for (int vector = 0; vector < kMaxPairWarps / kWarpsPerVector; ++vector) {
      if (vector > 0 && vector >= plan_.count_vectors) break;
      Cells& shared = cells()[vector * p_.columns() + column];
      Cells own = shared;
      MOEGRAPH_UNROLL
      for (int i = 0; i < kWarpsPerVector; ++i) {
        const std::uint32_t of_warp = own.words[i];
        own.words[i] = count;
        count += of_warp;
      }
      shared = own;
    }
    return static_cast<int>(count);
  }

  // Lanes find those that share their bin while the column warps scan.
  template <class CountOf>
  MOEGRAPH_DEVICE void lay_out_and_place(const LanePair& first, const CountOf& count_of) const {
    const unsigned peers = has_pairs_ ? __match_any_sync(kFullWarp, first.bin) : 0;
    int used = 0;
    MOEGRAPH_NO_UNROLL
    for (int base = 0; base == 0 || (!kOneRound && base < p_.columns());
         base += plan_.column_threads()) {
      used += lay_out(base + first_column_, used, count_of);
      if (kOneRound) break;
    }
    if (has_pairs_) place(first, peers);
  }

  // Finds where this chunk starts in a column, after `used` blocks, and returns how many blocks
  // this round's columns take. The first block also writes the summaries.
  template <class CountOf>
  MOEGRAPH_DEVICE int lay_out(int column, int used, const CountOf& count_of) const {
    const bool present = has_columns_ && column < p_.columns();
    ColumnCounts counts{0, 0};
    int blocks = 0;
    int through = 0;
    if (has_columns_) {
      if (present) counts = count_of(column);
      if (counts.total > 0 && p_.is_listed(column))
        blocks = plan_.block_size.divide(counts.total - 1) + 1;
      through = warp_inclusive_sum(blocks);
      if (lane_id() == kWarpSize - 1) warp_totals()[warp_] = through;
    }
    __syncthreads();
    int start = 0;
    int of_round = 0;
    if (has_columns_) {
      const bool is_column_warp = lane_id() >= plan_.first_column_warp && lane_id() < plan_.warps;
      const int of_warp = is_column_warp ? warp_totals()[lane_id()] : 0;
      const int earlier = __reduce_add_sync(kFullWarp, lane_id() < warp_ ? of_warp : 0);
      if (!kOneRound) of_round = __reduce_add_sync(kFullWarp, of_warp);
      start = (used + earlier + through - blocks) * p_.block_size;
      if (present) starts()[column] = start + counts.before;
    }
    __syncthreads();
    if (present && block_id() == 0) p_.write_summary(column, counts.total, blocks, start);
    return of_round;
  }

  MOEGRAPH_DEVICE void place(LanePair pair, unsigned peers) const {
    MOEGRAPH_NO_UNROLL
    for (int offset = kWarpSize;; offset += kWarpSize) {
      const bool present = pair.bin != LanePair::kAbsent;
      const int ahead = __popc(peers & ((1U << lane_id()) - 1));
      if (present) write(pair, starts()[pair.bin] + static_cast<int>(own_cell(pair.bin)) + ahead);
      if (kOneRound || offset >= plan_.pairs_per_warp) return;
      __syncwarp();
      if (present && ahead == 0) own_cell(pair.bin) += __popc(peers);
      pair = read_pair(offset);
      peers = __match_any_sync(kFullWarp, pair.bin);
      __syncwarp();
    }
  }

  // Every block in use starts with a pair, so that pair labels it.
  MOEGRAPH_DEVICE void write(const LanePair& pair, int slot) const {
    const bool dropped = pair.bin == p_.dropped_bin;
    p_.slots(pair.row, pair.pick) = dropped ? -1 : slot;
    if (dropped && !p_.keep_dropped) return;
    p_.sorted_ids(slot) = pair.row * p_.k + pair.pick;
    const int block = plan_.block_size.divide(slot);
    if (block * p_.block_size == slot) p_.block_experts(block) = p_.label_of(pair.bin);
  }

  const Params& p_;
  const AlignPlan& plan_;
  int warp_;
  bool has_pairs_;
  bool has_columns_;
  int first_column_;
};

// Launches the second kernel if the plan has one.
void finish_align(const AlignParams& params, const AlignPlan& plan, Stream stream);

}  // namespace moegraph::detail
