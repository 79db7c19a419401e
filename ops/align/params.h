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

inline constexpr int kMaxAlignChunks = 128;
inline constexpr int kChunksPerVector = 16;  // a GPU loads so many chunks' counts at once
inline constexpr int kWorkspaceSlack = 3;    // words, so that the counts can start at 16 bytes

// How many chunks' counts fit in the workspace.
inline int max_align_chunks(int experts) {
  const int most = ((1 << 18) - kWorkspaceSlack) / align_columns(experts);
  return std::min(kMaxAlignChunks, most / kChunksPerVector * kChunksPerVector);
}

// Tensors of any strides and dtypes. dense.h has the other layout.
struct AnyLayout {
  using Size = std::int64_t;
  using Ints = Strided<std::int32_t>;
  using Slots = Strided<std::int32_t>;
  using Ids = AnyStrided;
  using Mask = RowMask;
};

// In the order in which a kernel first needs them.
template <class Layout>
struct BasicAlignParams {
  int rows;
  int k;
  int experts;
  // Bins are listed in their order, so the dropped pairs' comes before the experts' or after.
  int first_expert_bin;
  int dropped_bin;
  bool keep_dropped;
  int block_size;
  int unused_block;
  std::int32_t* chunk_counts;  // a word for each chunk and column
  typename Layout::Slots slots;
  typename Layout::Ids ids;
  typename Layout::Mask mask;
  typename Layout::Ids expert_map;
  typename Layout::Size sorted_size, blocks_size;
  typename Layout::Ints sorted_ids, block_experts, total, counts, offsets, invalid;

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

  MOEGRAPH_HD Pair classify(int row, int pick) const {
    const std::int64_t id = ids.integer(row, pick);
    return classify_id(id, mask.padded(row));
  }

  // A caller's ids become indices only here.
  MOEGRAPH_HD Pair classify_id(std::int64_t id, bool padded) const {
    if (padded || !is_expert(id)) return {dropped_bin, !padded && id != -1};
    return {bin_of(static_cast<int>(id)), false};
  }

  MOEGRAPH_HD bool is_expert(std::int64_t id) const {
    return static_cast<std::uint64_t>(id) < static_cast<unsigned>(experts);
  }
  MOEGRAPH_HD int bin_of(int expert) const {
    if (!expert_map) return expert + first_expert_bin;
    const std::int64_t mapped = expert_map.integer(expert);
    return is_expert(mapped) ? static_cast<int>(mapped) + first_expert_bin : dropped_bin;
  }

  MOEGRAPH_HD bool is_listed(int column) const {
    const int unlisted = keep_dropped ? -1 : dropped_bin;
    return column < invalid_column() && column != unlisted;
  }
  MOEGRAPH_HD int label_of(int bin) const {
    return bin == dropped_bin ? -1 : bin - first_expert_bin;
  }

  // The invalid column comes last and has no length, so it starts at the total.
  MOEGRAPH_HD void write_summary(int column, int count, int blocks, int start) const {
    const int expert = column - first_expert_bin;
    if (is_expert(expert)) {
      counts(expert) = count;
      offsets(expert) = start;
    }
    if (expert < 0) total(1) = blocks;
    if (column == invalid_column()) {
      invalid(0) = count;
      offsets(experts) = start;
      total(0) = start;
    }
  }
};

using AlignParams = BasicAlignParams<AnyLayout>;

AlignParams check_align(const Checker& check, const TensorView& ids, std::int64_t num_experts,
                        std::int64_t block_size, const AlignOptions& options, const Alignment& out,
                        const TensorView& workspace);

void run_on_cpu(const AlignParams& params, const Threads& threads);
void run_on_gpu(const AlignParams& params, Stream stream);

}  // namespace moegraph::detail
