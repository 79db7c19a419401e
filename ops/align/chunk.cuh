#pragma once

// Alignment as device functions, for its own kernels and for route's.

#include <array>
#include <cstdint>

#include "align/plan.h"
#include "moegraph/detail/simt.cuh"

namespace moegraph::detail {

// A block's chunk. Each ranking warp owns a run of its pairs and a row of counts in shared memory.
// Atomics only count; a pair's place comes from scans and from its lane, so the order is stable.
class AlignChunk {
 public:
  MOEGRAPH_DEVICE AlignChunk(const AlignParams& params, const AlignPlan& plan)
      : p_(params), plan_(plan), scan_(reinterpret_cast<int*>(shared_memory())) {}

  MOEGRAPH_DEVICE int begin_row() const { return first_row_of(block_id()); }
  MOEGRAPH_DEVICE int end_row() const { return first_row_of(block_id() + 1); }

  // Comes first, and fills everything: pairs overwrite their slots after a barrier or a launch.
  // These stores wait for no count, and nothing waits for them until then.
  MOEGRAPH_DEVICE void clear_outputs() const { p_.fill_tail(0, grid_thread_id(), grid_threads()); }

  MOEGRAPH_DEVICE void run_first_launch() const {
    const int first_bin = count();
    if (plan_.chunks() > 1) publish();
    if (!plan_.one_launch) return;
    if (plan_.chunks() > 1) Cluster{plan_.chunks()}.sync();
    lay_out<kMaxClusterSize>();
    place(first_bin);
  }

  // Counting again is cheaper than keeping every warp's counts in global memory.
  MOEGRAPH_DEVICE void run_second_launch() const {
    const int first_bin = count();
    lay_out<32>();
    place(first_bin);
  }

 private:
  MOEGRAPH_DEVICE int first_row_of(int chunk) const {
    return static_cast<int>(
        std::min<std::int64_t>(std::int64_t{plan_.rows_per_chunk} * chunk, p_.rows));
  }

  MOEGRAPH_DEVICE int& cell(int warp, int column) const {
    return scan_[kAlignMaxWarps + warp * p_.columns() + column];
  }

  // The whole warp calls `visit(is_first, present, row, pick)` for 32 pairs at a time, in
  // ascending order.
  template <class Visit>
  MOEGRAPH_DEVICE void for_each_own_pair(const Visit& visit) const {
    if (warp_id() >= plan_.ranking_warps) return;
    const int first_row = begin_row();
    const auto k = static_cast<unsigned>(p_.k);
    const unsigned begin = warp_id() * plan_.pairs_per_warp;
    const unsigned end = std::min((end_row() - first_row) * k, begin + plan_.pairs_per_warp);
    MOEGRAPH_NO_UNROLL
    for (unsigned base = begin; base < end; base += kWarpSize) {
      const unsigned pair = base + lane_id();
      visit(base == begin, pair < end, first_row + static_cast<int>(pair / k),
            static_cast<int>(pair % k));
    }
  }

  // Returns the bin of this lane's first pair, which at decode sizes is its only one.
  MOEGRAPH_DEVICE int count() const {
    if (warp_id() < plan_.ranking_warps) {
      for (int i = lane_id(); i < p_.columns(); i += kWarpSize) cell(warp_id(), i) = 0;
    }
    __syncwarp();
    int first_bin = p_.invalid_column();
    for_each_own_pair([&](bool is_first, bool present, int row, int pick) {
      if (!present) return;
      const AlignParams::Pair pair = p_.classify(row, pick);
      atomicAdd(&cell(warp_id(), pair.bin), 1);
      if (pair.invalid) atomicAdd(&cell(warp_id(), p_.invalid_column()), 1);
      if (is_first) first_bin = pair.bin;
    });
    __syncthreads();
    return first_bin;
  }

  MOEGRAPH_DEVICE int own_count(int column) const {
    int count = 0;
    for (int warp = 0; warp < plan_.ranking_warps; ++warp) count += cell(warp, column);
    return count;
  }

  MOEGRAPH_DEVICE void publish() const {
    MOEGRAPH_NO_UNROLL
    for (int column = thread_id(); column < p_.columns(); column += block_size()) {
      p_.chunk_counts[block_id() * p_.columns() + column] = own_count(column);
    }
  }

  // A column's pairs in earlier chunks, and in all. Each round costs a trip to the L2 cache.
  template <int InFlight>
  MOEGRAPH_DEVICE Scanned<int> count_over_chunks(int column) const {
    if (plan_.chunks() == 1) return {0, own_count(column)};
    Scanned<int> counts{0, 0};
    const std::int32_t* theirs = p_.chunk_counts + column;
    MOEGRAPH_NO_UNROLL
    for (int base = 0; base < plan_.chunks(); base += InFlight) {
      std::array<int, InFlight> loaded{};
      MOEGRAPH_UNROLL
      for (int i = 0; i < InFlight; ++i) {
        if (base + i < plan_.chunks()) loaded[i] = theirs[(base + i) * p_.columns()];
      }
      MOEGRAPH_UNROLL
      for (int i = 0; i < InFlight; ++i) {
        counts.before += base + i < block_id() ? loaded[i] : 0;
        counts.total += loaded[i];
      }
    }
    return counts;
  }

  // Turns the warps' counts into cursors. The first block also writes the counts and offsets.
  template <int InFlight>
  MOEGRAPH_DEVICE void lay_out() const {
    int used = 0;
    MOEGRAPH_NO_UNROLL
    for (int base = 0; base < p_.columns(); base += block_size()) {
      const int column = base + thread_id();
      const bool present = column < p_.columns();
      const Scanned<int> counts =
          present ? count_over_chunks<InFlight>(column) : Scanned<int>{0, 0};
      const int length = p_.length_of(column, counts.total);
      const Scanned<int> lengths = block_exclusive_sum(length, scan_);
      const int start = used + lengths.before;
      used += lengths.total;

      if (p_.is_listed(column)) set_cursors(column, start + counts.before);
      if (present && block_id() == 0) p_.write_summary(column, counts.total, start);
      __syncthreads();
    }
  }

  MOEGRAPH_DEVICE void set_cursors(int column, int cursor) const {
    for (int warp = 0; warp < plan_.ranking_warps; ++warp) {
      const int count = cell(warp, column);
      cell(warp, column) = cursor;
      cursor += count;
    }
  }

  MOEGRAPH_DEVICE void place(int first_bin) const {
    for_each_own_pair([&](bool is_first, bool present, int row, int pick) {
      int bin = first_bin;
      if (!is_first) bin = present ? p_.classify(row, pick).bin : p_.invalid_column();
      const unsigned peers = __match_any_sync(kFullWarp, bin);
      const int ahead = __popc(peers & ((1U << lane_id()) - 1));
      const int cursor = p_.is_listed(bin) ? cell(warp_id(), bin) : 0;
      __syncwarp();
      if (p_.is_listed(bin) && ahead == 0) cell(warp_id(), bin) = cursor + __popc(peers);
      __syncwarp();
      if (present) p_.place(row, pick, bin, cursor + ahead);
    });
  }

  const AlignParams& p_;
  const AlignPlan& plan_;
  int* scan_;  // kAlignMaxWarps words for the scan, then the cells
};

// Launches the second kernel if the plan has one.
void finish_align(const AlignParams& params, const AlignPlan& plan, Stream stream);

}  // namespace moegraph::detail
