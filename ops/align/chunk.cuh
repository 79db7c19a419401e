#pragma once

// Alignment as device functions, for its own kernels and for route's.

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

  MOEGRAPH_DEVICE int begin_row() const { return p_.first_row_of(block_id(), plan_.chunks()); }
  MOEGRAPH_DEVICE int end_row() const { return p_.first_row_of(block_id() + 1, plan_.chunks()); }

  MOEGRAPH_DEVICE void run_first_launch() const {
    count();
    if (plan_.chunks() > 1) publish();
    if (!plan_.one_launch) return;
    if (plan_.chunks() > 1) Cluster{plan_.chunks()}.sync();
    lay_out();
    place();
  }

  // Counting again is cheaper than keeping every warp's counts in global memory.
  MOEGRAPH_DEVICE void run_second_launch() const {
    count();
    lay_out();
    place();
  }

 private:
  MOEGRAPH_DEVICE int& cell(int warp, int column) const {
    return scan_[kAlignMaxWarps + warp * p_.columns() + column];
  }

  // The whole warp calls `visit(present, row, pick)` for 32 pairs at a time, in ascending order.
  template <class Visit>
  MOEGRAPH_DEVICE void for_each_own_pair(const Visit& visit) const {
    if (warp_id() >= plan_.ranking_warps) return;
    const int first_row = begin_row();
    const auto k = static_cast<unsigned>(p_.k);
    const unsigned size = static_cast<unsigned>(end_row() - first_row) * k;
    const auto share = round_up<unsigned>(ceil_div<unsigned>(size, plan_.ranking_warps), kWarpSize);
    const unsigned end = std::min(size, (warp_id() + 1) * share);
    for (unsigned base = warp_id() * share; base < end; base += kWarpSize) {
      const unsigned pair = base + lane_id();
      visit(pair < end, first_row + static_cast<int>(pair / k), static_cast<int>(pair % k));
    }
  }

  MOEGRAPH_DEVICE void count() const {
    const int cells = plan_.ranking_warps * p_.columns();
    for (int i = thread_id(); i < cells; i += block_size()) cell(0, i) = 0;
    __syncthreads();
    for_each_own_pair([&](bool present, int row, int pick) {
      if (!present) return;
      const AlignParams::Pair pair = p_.classify(row, pick);
      atomicAdd(&cell(warp_id(), pair.bin), 1);
      if (pair.invalid) atomicAdd(&cell(warp_id(), p_.invalid_column()), 1);
    });
    __syncthreads();
  }

  MOEGRAPH_DEVICE int own_count(int column) const {
    int count = 0;
    for (int warp = 0; warp < plan_.ranking_warps; ++warp) count += cell(warp, column);
    return count;
  }

  MOEGRAPH_DEVICE void publish() const {
    for (int column = thread_id(); column < p_.columns(); column += block_size()) {
      p_.chunk_counts[block_id() * p_.columns() + column] = own_count(column);
    }
  }

  // A column's pairs in earlier chunks, and in all.
  MOEGRAPH_DEVICE Scanned<int> count_over_chunks(int column) const {
    if (plan_.chunks() == 1) return {0, own_count(column)};
    Scanned<int> counts{0, 0};
    for (int chunk = 0; chunk < plan_.chunks(); ++chunk) {
      const int count = p_.chunk_counts[chunk * p_.columns() + column];
      counts.before += chunk < block_id() ? count : 0;
      counts.total += count;
    }
    return counts;
  }

  // Turns the warps' counts into cursors, and writes this block's share of all that is not a pair.
  // Filler and pairs never share a slot, so nothing is cleared first.
  MOEGRAPH_DEVICE void lay_out() const {
    int used = 0;
    for (int base = 0; base < p_.columns(); base += block_size()) {
      const int column = base + thread_id();
      const bool present = column < p_.columns();
      const Scanned<int> counts = present ? count_over_chunks(column) : Scanned<int>{0, 0};
      const int length = p_.length_of(column, counts.total);
      const Scanned<int> lengths = block_exclusive_sum(length, scan_);
      const int start = used + lengths.before;
      used += lengths.total;

      if (p_.is_listed(column)) set_cursors(column, start + counts.before);
      const bool own = present && column % plan_.chunks() == block_id();
      if (own) p_.write_summary(column, counts.total, start);
      fill(start + length, own && length > 0 ? length - counts.total : 0);
      __syncthreads();
    }
    p_.fill_tail(used, grid_thread_id(), grid_threads());
  }

  MOEGRAPH_DEVICE void set_cursors(int column, int cursor) const {
    for (int warp = 0; warp < plan_.ranking_warps; ++warp) {
      const int count = cell(warp, column);
      cell(warp, column) = cursor;
      cursor += count;
    }
  }

  // The warp writes, for each of its lanes in turn, `size` fillers that stop at `end`.
  MOEGRAPH_DEVICE void fill(int end, int size) const {
    for (unsigned lanes = __ballot_sync(kFullWarp, size > 0); lanes != 0; lanes &= lanes - 1) {
      const int lane_end = __shfl_sync(kFullWarp, end, lowest_bit(lanes));
      const int lane_size = __shfl_sync(kFullWarp, size, lowest_bit(lanes));
      for (int i = lane_id(); i < lane_size; i += kWarpSize)
        p_.sorted_ids(lane_end - 1 - i) = p_.pairs();
    }
  }

  MOEGRAPH_DEVICE void place() const {
    for_each_own_pair([&](bool present, int row, int pick) {
      const int bin = present ? p_.classify(row, pick).bin : p_.invalid_column();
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
