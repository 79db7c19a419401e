#pragma once

// A checked call of align, and the rules that its CPU and CUDA paths share.
//
// Both make a counting sort. The rows are cut into chunks; each chunk counts its pairs by bin, a
// scan of the counts gives each chunk a cursor in each bin, and it places its pairs in order.

#include <algorithm>
#include <cstdint>

#include "common/row_mask.h"
#include "moegraph/align.h"
#include "moegraph/detail/strided.h"

namespace moegraph::detail {

class Checker;

// One for each expert, one for the dropped pairs, and a tally of those among them that are invalid.
MOEGRAPH_HD int align_columns(int experts) { return experts + 2; }

// How many chunks' counts fit in the workspace.
inline int max_align_chunks(int experts) {
  return std::min(128, (1 << 18) / align_columns(experts));
}

struct AlignParams {
  AnyStrided ids;
  AnyStrided expert_map;
  RowMask mask;
  Strided<std::int32_t> sorted_ids, block_experts, total, counts, offsets, slots, invalid;
  std::int32_t* chunk_counts;  // [chunks, columns()]
  std::int64_t sorted_size;
  std::int64_t blocks_size;
  int rows;
  int k;
  int experts;
  int block_size;
  int unused_block;
  // Bins are listed in their order, so the dropped pairs' comes before the experts' or after.
  int first_expert_bin;
  int dropped_bin;
  bool keep_dropped;

  struct Pair {
    int bin;
    bool invalid;
  };

  MOEGRAPH_HD int pairs() const { return rows * k; }
  MOEGRAPH_HD int columns() const { return align_columns(experts); }
  MOEGRAPH_HD int invalid_column() const { return experts + 1; }

  MOEGRAPH_HD int first_row_of(int chunk, int chunks) const {
    return static_cast<int>(std::int64_t{rows} * chunk / chunks);
  }

  // The only reader of ids: nothing becomes an index without passing here.
  MOEGRAPH_HD Pair classify(int row, int pick) const {
    if (mask.padded(row)) return {dropped_bin, false};
    std::int64_t id = ids.integer(row, pick);
    if (id < 0 || id >= experts) return {dropped_bin, id != -1};
    if (expert_map) id = expert_map.integer(id);
    return {id >= 0 && id < experts ? static_cast<int>(id) + first_expert_bin : dropped_bin, false};
  }

  MOEGRAPH_HD bool is_listed(int column) const {
    return column == dropped_bin ? keep_dropped : column < invalid_column();
  }
  MOEGRAPH_HD int label_of(int bin) const {
    return bin == dropped_bin ? -1 : bin - first_expert_bin;
  }
  MOEGRAPH_HD int length_of(int column, int count) const {
    return is_listed(column) ? round_up(count, block_size) : 0;
  }

  // Every block in use starts with a pair, so that pair labels it.
  MOEGRAPH_HD void place(int row, int pick, int bin, int slot) const {
    slots(row, pick) = bin == dropped_bin ? -1 : slot;
    if (!is_listed(bin)) return;
    sorted_ids(slot) = row * k + pick;
    if (slot % block_size == 0) block_experts(slot / block_size) = label_of(bin);
  }

  // The invalid column comes last and has no length, so it starts at the total.
  MOEGRAPH_HD void write_summary(int column, int count, int start) const {
    if (column == invalid_column()) {
      invalid(0) = count;
      offsets(experts) = start;
      total(0) = start;
    } else if (column != dropped_bin) {
      counts(column - first_expert_bin) = count;
      offsets(column - first_expert_bin) = start;
    } else if (first_expert_bin > 0) {
      total(1) = ceil_div(count, block_size);
    }
  }

  // The share of worker `first` of `step` in filling what lies past the total.
  MOEGRAPH_HD void fill_tail(int used, std::int64_t first, std::int64_t step) const {
    for (std::int64_t i = used + first; i < sorted_size; i += step) sorted_ids(i) = pairs();
    for (std::int64_t i = used / block_size + first; i < blocks_size; i += step) {
      block_experts(i) = unused_block;
    }
  }
};

AlignParams check_align(const Checker& check, const TensorView& ids, std::int64_t num_experts,
                        std::int64_t block_size, const AlignOptions& options, const Alignment& out,
                        const TensorView& workspace);

void run_on_cpu(const AlignParams& params, const Threads& threads);
void run_on_gpu(const AlignParams& params, Stream stream);

}  // namespace moegraph::detail
