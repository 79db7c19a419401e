#pragma once

#include "align/chunk_counts.cuh"
#include "align/plan.h"

namespace moegraph::detail {

// Where a block's pairs start in each column, at the front of its shared memory. A warp scans a run
// of 32 columns and adds their length to the start of every later run, so one barrier is enough.
class ColumnLayout {
 public:
  // Every column calls it, and a block barrier must follow.
  MOEGRAPH_DEVICE static void clear(int column, int columns) {
    if (column * kWarpSize < columns) run_starts()[column] = 0;
  }

  // A whole warp calls it, with a column of `length` slots for each lane. A barrier must follow.
  template <int MostRuns>
  MOEGRAPH_DEVICE static void add_run(unsigned column, int columns, int length,
                                      ColumnCounts counts) {
    const auto of_run = static_cast<int>(warp_sum(static_cast<std::uint32_t>(length)));
    entries()[column] = {warp_inclusive_sum(length) - length + counts.before, counts.total};
    MOEGRAPH_NO_UNROLL
    for (int ahead = 1; ahead < MostRuns; ahead += kWarpSize) {
      const int later = static_cast<int>(column / kWarpSize) + ahead + lane_id();
      if (later * kWarpSize < columns) atomicAdd(&run_starts()[later], of_run);
    }
  }

  MOEGRAPH_DEVICE static int start_of(unsigned column) {
    return run_starts()[column / kWarpSize] + entries()[column].start;
  }
  MOEGRAPH_DEVICE static int total_of(int column) { return entries()[column].total; }

  // The shared memory that is left.
  MOEGRAPH_DEVICE static void* end(const AlignPlan& plan) {
    return entries() + plan.padded_columns;
  }

 private:
  struct alignas(8) Entry {
    int start;  // within its run
    int total;
  };

  MOEGRAPH_DEVICE static int* run_starts() { return reinterpret_cast<int*>(shared_memory()); }
  MOEGRAPH_DEVICE static Entry* entries() {
    return reinterpret_cast<Entry*>(run_starts() + kMaxColumnRuns);
  }
};

}  // namespace moegraph::detail
