#pragma once

// The usual call of align, whose tensors are contiguous. At decode sizes a thread runs a few
// hundred instructions, and strides of 64 bits would add half as many again.

#include <algorithm>
#include <cstdint>

#include "align/params.h"

namespace moegraph::detail {

struct DenseLayout {
  using Size = int;

  struct Ints {
    std::int32_t* data;

    MOEGRAPH_HD std::int32_t& operator()(int index) const { return data[index]; }
  };

  using Slots = Ints;  // by pair

  struct Ids {
    const char* data;
    int row_stride;
    int is_wide;  // int64, and else int32

    MOEGRAPH_HD explicit operator bool() const { return data != nullptr; }
    MOEGRAPH_HD std::int64_t integer(std::int64_t row, int column = 0) const {
      const int at = static_cast<int>(row) * row_stride + column;
      if (is_wide != 0) return reinterpret_cast<const std::int64_t*>(data)[at];
      return reinterpret_cast<const std::int32_t*>(data)[at];
    }
  };

  struct Mask {
    const std::int32_t* device_count;
    const std::uint8_t* flags;
    int host_count;

    MOEGRAPH_HD bool padded(int row) const {
      const int count = device_count != nullptr ? *device_count : host_count;
      const std::uint8_t flag = flags != nullptr ? flags[row] : 0;
      return row >= count || flag != 0;
    }
  };
};

using DenseAlign = BasicAlignParams<DenseLayout>;

// All but the ids, which route never reads.
inline bool has_dense_layout(const AlignParams& p) {
  const auto is_vector = [](const auto& tensor) {
    return tensor.data == nullptr || tensor.row_stride == 1;
  };
  return is_vector(p.sorted_ids) && reinterpret_cast<std::uintptr_t>(p.sorted_ids.data) % 16 == 0 &&
         std::max(p.sorted_size, p.blocks_size) < 1 << 30 && is_vector(p.block_experts) &&
         is_vector(p.counts) && is_vector(p.offsets) &&
         (is_vector(p.total) || p.first_expert_bin == 0) && is_vector(p.mask.flags) &&
         p.slots.row_stride == p.k && (p.slots.column_stride == 1 || p.k == 1) &&
         is_vector(p.expert_map.layout) && p.expert_map.dtype != DType::kUInt32;
}

inline bool has_dense_ids(const AlignParams& p) {
  const Strided<char>& ids = p.ids.layout;
  return p.ids.dtype != DType::kUInt32 && (ids.column_stride == 1 || p.k == 1) &&
         ids.row_stride >= 0 && ids.row_stride < (1 << 30) / std::max(p.rows, 1);
}

inline DenseAlign dense_align(const AlignParams& p) {
  const auto ids = [](const AnyStrided& any) {
    return DenseLayout::Ids{any.layout.data, static_cast<int>(any.layout.row_stride),
                            any.dtype == DType::kInt64 ? 1 : 0};
  };
  return {.rows = p.rows,
          .k = p.k,
          .experts = p.experts,
          .first_expert_bin = p.first_expert_bin,
          .dropped_bin = p.dropped_bin,
          .keep_dropped = p.keep_dropped,
          .block_size = p.block_size,
          .unused_block = p.unused_block,
          .chunk_counts = p.chunk_counts,
          .slots = {p.slots.data},
          .ids = ids(p.ids),
          .mask = {p.mask.device_count, p.mask.flags.data,
                   static_cast<int>(std::clamp<std::int64_t>(p.mask.host_count, 0, p.rows))},
          .expert_map = ids(p.expert_map),
          .sorted_size = static_cast<int>(p.sorted_size),
          .blocks_size = static_cast<int>(p.blocks_size),
          .sorted_ids = {p.sorted_ids.data},
          .block_experts = {p.block_experts.data},
          .total = {p.total.data},
          .counts = {p.counts.data},
          .offsets = {p.offsets.data},
          .invalid = {p.invalid.data}};
}

}  // namespace moegraph::detail
