#pragma once

// What a kernel sees of a checked Projection. Strides are in bytes.

#include <cstdint>

#include "common/divisor.h"
#include "math/weights.h"
#include "moegraph/detail/strided.h"

namespace moegraph::detail {

inline Format format_of(DType dtype) {
  if (dtype == DType::kFloat32) return Format::kFloat32;
  if (dtype == DType::kFloat16) return Format::kFloat16;
  if (dtype == DType::kBFloat16) return Format::kBFloat16;
  if (dtype == DType::kFloat8E4M3) return Format::kFp8;
  return dtype == DType::kUInt8 ? Format::kFp4 : Format::kInt4;
}

struct Cube {
  const char* data = nullptr;
  std::int64_t expert_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  MOEGRAPH_HD const char* row(int expert, int index) const {
    return data + expert * expert_stride + index * row_stride;
  }
};

struct Scales {
  Cube cube;
  DType dtype = DType::kFloat32;
  int blocks = 0;  // in a row
  int height = 1;  // of a block
  Divisor by_height;
  Divisor by_words;  // of a block's row

  MOEGRAPH_HD const char* row(int expert, int output) const {
    return cube.row(expert, by_height.divide(output));
  }

  // For scale_of. A GPU waits for the load only there.
  MOEGRAPH_HD std::uint32_t bits(const char* row, int block) const {
    const char* address = row + block * cube.column_stride;
    if (dtype == DType::kFloat32) return bits_of(*reinterpret_cast<const float*>(address));
    if (dtype == DType::kUInt8) return static_cast<std::uint8_t>(*address);
    return *reinterpret_cast<const std::uint16_t*>(address);
  }

  MOEGRAPH_HD float of_word(const char* row, int word) const {
    return scale_of(bits(row, by_words.divide(word)), dtype);
  }
};

struct Matrices {
  Format format = Format::kFloat32;
  int experts = 0;
  int outputs = 0;
  int inputs = 0;
  int row_bytes = 0;  // of a row's weights, were they contiguous
  bool has_contiguous_rows = false;
  Cube weights;
  Scales scales;
  AnyStrided bias;

  // Word `index` of a row with any strides and alignment. Past the row's end, weights are 0 bits.
  template <Format F>
  MOEGRAPH_HD std::uint32_t word(const char* row, int index) const {
    std::uint32_t word = 0;
    if constexpr (F == Format::kFloat32) {
      word = bits_of(*reinterpret_cast<const float*>(row + index * weights.column_stride));
    } else if constexpr (is_quantized(F)) {
      MOEGRAPH_UNROLL
      for (int at = 0; at < 4; ++at) {
        word |= std::uint32_t{static_cast<std::uint8_t>(row[4 * index + at])} << (8 * at);
      }
    } else {
      const auto half = [&](int input) -> std::uint32_t {
        return *reinterpret_cast<const std::uint16_t*>(row + input * weights.column_stride);
      };
      word = half(2 * index) | (2 * index + 1 < inputs ? half(2 * index + 1) << 16 : 0);
    }
    return word;
  }

  // Adding 0 makes -0 into +0: which of them a sum gives depends on the padding of its loop.
  MOEGRAPH_HD float biased(float sum, int expert, int output) const {
    return bias ? (sum + 0.0F) + bias.real(expert, output) : sum + 0.0F;
  }
};

}  // namespace moegraph::detail
