#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "sample/adjust.h"
#include "sample/cpu/edits.h"
#include "sample/race.h"
#include "simd/row_kernels.h"

namespace moegraph::detail {

// Aligned, so that no vector straddles two cache lines.
struct alignas(64) TileBuffer : std::array<float, kTileSize + kSpill> {};

// One row's logits, a tile at a time. Widening and adjusting a tile again on each visit costs less
// than a copy of the row, since most passes visit few.
class HostLogits {
 public:
  explicit HostLogits(const SampleParams& params) : p_(params) {}

  // Returns false if the row's path of drafts is too long.
  bool open(std::int64_t row, const Adjuster& adjuster) {
    open_raw(row);
    adjuster_ = adjuster;
    if (adjuster.changes_any()) in_place_ = nullptr;
    return !p_.has_edits || edits_.list(p_, row, adjuster);
  }

  void open_raw(std::int64_t row) {
    row_ = row;
    adjuster_ = {};
    edits_.clear();
    const bool plain = p_.logits.dtype == DType::kFloat32 && p_.logits.layout.column_stride == 1;
    in_place_ = plain ? p_.logits.address<float>(row) : nullptr;
  }

  // In place if the tile is plain float32 already, else in `buffer`.
  std::span<const float> tile(int tile, TileBuffer& buffer) const {
    const int first = tile * kTileSize;
    const int size = std::min(kTileSize, p_.vocabulary - first);
    const bool is_plain = in_place_ != nullptr && !edits_.change(tile);
    const float* logits = is_plain ? in_place_ + first : convert(first, size, buffer);
    return {logits, logits + size};
  }

  float at(int token) const {
    TileBuffer buffer;
    return tile(token / kTileSize, buffer)[token % kTileSize];
  }

 private:
  static_assert(kTileSize % kTokensPerWord == 0);

  // A table, since the baseline instruction set has no shift by a vector.
  static constexpr auto kBits = [] {
    std::array<std::uint32_t, kTokensPerWord> bits{};
    for (int bit = 0; bit < kTokensPerWord; ++bit) bits[bit] = 1U << bit;
    return bits;
  }();

  [[gnu::noinline]] const float* convert(int first, int size, TileBuffer& buffer) const {
    const float* logits = float_run(p_.logits, row_, first, size, buffer.data());
    if (logits != buffer.data()) std::copy_n(logits, size, buffer.data());
    for (int at = 0; adjuster_.changes_any() && at < size; at += kTokensPerWord) {
      adjust_word(adjuster_, first + at, std::min(kTokensPerWord, size - at), &buffer[at]);
    }
    if (edits_.change(first / kTileSize)) edits_.apply(first, std::span(buffer).first(size));
    return buffer.data();
  }

  static void adjust_word(const Adjuster& adjuster, int first, int size, float* logits) {
    const Adjuster::Changes changes = adjuster.changes_from(first);
    for (int bit = 0; changes.banned != 0 && bit < size; ++bit) {
      logits[bit] = (changes.banned & kBits[bit]) != 0 ? -kInfinity : logits[bit];
    }
    for (std::uint32_t rest = changes.seen; rest != 0; rest &= rest - 1) {
      const int bit = std::countr_zero(rest);
      if (bit < size) logits[bit] = adjuster.penalized(logits[bit], first + bit);
    }
  }

  const SampleParams& p_;
  std::int64_t row_ = 0;
  const float* in_place_ = nullptr;
  Adjuster adjuster_;
  HostEdits edits_;
};

}  // namespace moegraph::detail
