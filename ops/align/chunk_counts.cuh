#pragma once

#include <array>
#include <cstdint>

#include "align/plan.h"
#include "common/packed.cuh"

namespace moegraph::detail {

// A column's pairs in earlier chunks, and in all.
struct ColumnCounts {
  int before;
  int total;
};

// Every chunk's count of every column, in the workspace. Each block reads them all, so they are
// bytes: one load brings sixteen chunks' and four instructions add them. A larger count takes a
// further plane for each further byte.
class ChunkCounts {
 public:
  MOEGRAPH_DEVICE ChunkCounts(const AlignPlan& plan, std::int32_t* workspace, int columns)
      : plan_(plan), vectors_(reinterpret_cast<Vector*>(workspace)), columns_(columns) {}

  MOEGRAPH_DEVICE void publish(int column, int count) const {
    MOEGRAPH_NO_UNROLL
    for (int plane = 0; plane < plan_.count_bytes; ++plane) {
      auto* bytes = reinterpret_cast<std::uint8_t*>(at(plane, vector_of(block_id()), column));
      bytes[block_id() & (kChunksPerVector - 1)] = static_cast<std::uint8_t>(count >> 8 * plane);
    }
  }

  // There are `Vectors` times 16 chunks at most.
  template <int Vectors>
  MOEGRAPH_DEVICE ColumnCounts over_chunks(int column) const {
    const int own = Vectors > 1 ? vector_of(block_id()) : 0;
    const int last = Vectors > 1 ? vector_of(plan_.chunks - 1) : 0;
    ColumnCounts counts{0, 0};
    MOEGRAPH_NO_UNROLL
    for (int plane = plan_.count_bytes - 1; plane >= 0; --plane) {
      const Vector* first = at(plane, 0, column);
      std::array<Vector, Vectors - 1> whole;
      MOEGRAPH_UNROLL
      for (int i = 0; i < Vectors - 1; ++i) whole[i] = first[std::min(i, last) * columns_];
      int before = sum(first[own * columns_], block_id() - own * kChunksPerVector);
      int total = sum(first[last * columns_], plan_.chunks - last * kChunksPerVector);
      MOEGRAPH_UNROLL
      for (int i = 0; i < Vectors - 1; ++i) {
        const int of_vector = sum(whole[i], kChunksPerVector);
        if (i < own) before += of_vector;
        if (i < last) total += of_vector;
      }
      counts = {counts.before * 256 + before, counts.total * 256 + total};
    }
    return counts;
  }

 private:
  using Vector = Packet<kChunksPerVector / 4>;

  MOEGRAPH_DEVICE static int vector_of(unsigned chunk) {
    return static_cast<int>(chunk / kChunksPerVector);
  }
  MOEGRAPH_DEVICE Vector* at(int plane, int vector, int column) const {
    return vectors_ + ((plane * (vector_of(plan_.chunks - 1) + 1) + vector) * columns_ + column);
  }

  // Of the first `count` bytes. The others may be unwritten.
  MOEGRAPH_DEVICE static int sum(const Vector& bytes, int count) {
    unsigned total = 0;
    MOEGRAPH_UNROLL
    for (int i = 0; i < 4; ++i) {
      const unsigned ones = __funnelshift_rc(0x01010101U, 0, std::max(32 * i + 32 - 8 * count, 0));
      total = __dp4a(bytes.words[i], ones, total);
    }
    return static_cast<int>(total);
  }

  const AlignPlan& plan_;
  Vector* vectors_;
  int columns_;
};

}  // namespace moegraph::detail
