#pragma once

#include <cstdint>
#include <optional>

#include "moegraph/rows.h"
#include "moegraph/stream.h"

namespace moegraph {

struct AlignOptions {
  std::optional<TensorView> expert_map;  // integer [E], from global to local id
  bool keep_dropped = false;             // list dropped pairs last; needs Pad::kSkip
  Padding padding;
  Pad pad = Pad::kFirst;
  bool dropped_first = false;  // list them first, as Marlin wants; needs keep_dropped
};

// All int32. Pair t * k + j stands for ids[t, j], and N = T * k.
struct Alignment {
  TensorView sorted_ids;     // [capacity or more]: pairs by expert, ascending; filler is N
  TensorView block_experts;  // [capacity / block_size or more]
  TensorView total;          // [1]: how much of sorted_ids is in use. With dropped_first [2]:
                             // that, and how many blocks hold dropped pairs
  TensorView counts;         // [E]
  TensorView offsets;        // [E + 1]: where each expert starts, then total
  TensorView slots;          // [T, k]: each pair's place in sorted_ids, -1 if dropped
  TensorView invalid;        // [1]: ids of unpadded rows that were neither an expert nor -1
};

// The least length of sorted_ids.
std::int64_t align_capacity(std::int64_t pairs, std::int64_t num_experts, std::int64_t block_size,
                            bool keep_dropped = false);

// The least length of the workspace: contiguous int32, at most 1 MiB, with any contents.
std::int64_t align_workspace_size(std::int64_t num_experts);

// Sorts the pairs of `ids` (int32, uint32 or int64 [T, k]) by expert, stably, into whole blocks.
void align(const TensorView& ids, std::int64_t num_experts, std::int64_t block_size,
           const AlignOptions& options, const Alignment& out, const TensorView& workspace,
           Stream stream);

}  // namespace moegraph
