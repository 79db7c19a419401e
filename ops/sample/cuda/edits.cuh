#pragma once

// A row's edits, as a hash table in each block's shared memory. A bucket is a tile, so the lanes of
// a warp walk the same chain. A token may have several edits, which all get the same logit.

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/packed.cuh"
#include "sample/cuda/shared.cuh"
#include "sample/edits.h"

namespace moegraph::detail {

// Edits are numbered from 1: the bias's columns, and then the drafts.
struct alignas(kSharedBytesPerEdit) Edit {
  static constexpr unsigned kEnd = 0;
  static constexpr unsigned kUnused = (1U << (32 - kIndexBits)) - 1;

  std::uint32_t link;  // the token, and above it the number of the next edit
  float logit;

  MOEGRAPH_DEVICE int token() const { return static_cast<int>(link & kLastIndex); }
  MOEGRAPH_DEVICE unsigned next() const { return link >> kIndexBits; }
};

static_assert(sizeof(Edit) == kSharedBytesPerEdit);
static_assert(kMaxBiases + kMaxDraftDepth < Edit::kUnused);

MOEGRAPH_DEVICE Edit& edit_at(unsigned number) {
  return reinterpret_cast<Edit*>(shared_memory() + shared().edits_offset)[number - 1];
}

MOEGRAPH_DEVICE unsigned& first_edit_near(int token) {
  return shared().edit_buckets[static_cast<unsigned>(token) / kTileSize % kEditBuckets];
}

MOEGRAPH_DEVICE bool has_edits_near(int token) { return first_edit_near(token) != Edit::kEnd; }

// The logits of N tokens from `first` on, with their edits put in.
template <std::size_t N>
MOEGRAPH_OUT_OF_LINE std::array<float, N> with_edits(std::array<float, N> logits, int first) {
  MOEGRAPH_NO_UNROLL
  for (unsigned number = first_edit_near(first); number != Edit::kEnd;) {
    const Edit edit = edit_at(number);
    MOEGRAPH_UNROLL
    for (int i = 0; i < static_cast<int>(N); ++i)
      logits[i] = edit.token() - first == i ? edit.logit : logits[i];
    number = edit.next();
  }
  return logits;
}

// Bit i is set if token `first + i` has an edit, for i below `size`.
MOEGRAPH_OUT_OF_LINE static unsigned edited_among(int first, unsigned size) {
  unsigned bits = 0;
  MOEGRAPH_NO_UNROLL
  for (unsigned number = first_edit_near(first); number != Edit::kEnd;) {
    const Edit edit = edit_at(number);
    const unsigned place = edit.token() - first;
    if (place < size) bits |= 1U << place;
    number = edit.next();
  }
  return bits;
}

MOEGRAPH_DEVICE float edited_logit(const SampleParams& p, int row, int token) {
  int biases = 0;
  int drafted = 0;
  int column = p.bias.width;
  MOEGRAPH_NO_UNROLL
  for (unsigned number = first_edit_near(token); number != Edit::kEnd;
       number = edit_at(number).next()) {
    if (edit_at(number).token() != token) continue;
    const int place = static_cast<int>(number) - 1;
    ++(place < p.bias.width ? biases : drafted);
    column = std::min(column, place);
  }
  // A chain's order is by chance, so several biases are added in that of their columns.
  float logit = p.logits.real(row, token);
  MOEGRAPH_NO_UNROLL
  for (; biases > 0; ++column) {
    const Edit& edit = edit_at(column + 1);
    if (edit.token() != token || edit.next() == Edit::kUnused) continue;
    logit = biased(logit, p.bias.values.real(row, column));
    --biases;
  }
  return shared().settings.adjuster.adjusted(logit, token, drafted);
}

// The whole block calls it, once the settings are read. Returns false if the path is too long.
MOEGRAPH_OUT_OF_LINE static bool list_edits(const SampleParams& p, int row) {
  const auto add = [](unsigned number, int token) {
    edit_at(number).link = token < 0
                               ? Edit::kUnused << kIndexBits
                               : atomicExch(&first_edit_near(token), number) << kIndexBits | token;
  };
  if (thread_id() < kEditBuckets / 4)
    reinterpret_cast<Packet<4>*>(shared().edit_buckets.data())[thread_id()] = {};
  if (thread_id() == 0) shared().edits_offset = shared_bytes_before_edits(p.vocabulary);
  __syncthreads();

  MOEGRAPH_NO_UNROLL
  for (int column = thread_id(); column < p.bias.width; column += block_size())
    add(column + 1, bias_entry(p, row, column).token);
  if (thread_id() == block_size() - 1) {
    int count = p.bias.width;
    const bool fits = for_each_draft_on_path(p, row, [&](int token) { add(++count, token); });
    shared().edit_count = fits ? count : -1;
  }
  __syncthreads();

  const int count = shared().edit_count;
  MOEGRAPH_NO_UNROLL
  for (int number = thread_id() + 1; number <= count; number += block_size()) {
    Edit& edit = edit_at(number);
    if (edit.next() != Edit::kUnused) edit.logit = edited_logit(p, row, edit.token());
  }
  __syncthreads();
  return count >= 0;
}

}  // namespace moegraph::detail
