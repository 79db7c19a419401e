#pragma once

// Checked calls of the experts' products. Pick `ids[t, j]` is pair t * k + j.

#include <array>
#include <cstdint>

#include "common/row_mask.h"
#include "experts/matrices.h"
#include "math/activation.h"
#include "moegraph/stream.h"

namespace moegraph::detail {

// Multiplies the input of each pair by its expert's matrices. A layer is two of these: the first
// writes each pair's activated hidden state, and the second sums the pairs of each row.
struct ProductParams {
  std::array<Matrices, 2> matrices;  // alike in format and shape
  bool is_gated;                     // else there is only the first
  bool is_interleaved;               // the plain rows of gate and up alternate, as in GPT-OSS
  AnyStrided x;
  bool x_is_by_pair;  // and not by row

  AnyStrided ids;  // absent: expert 0
  int rows;
  int k;
  RowMask mask;

  bool activates;
  Activator activator;
  Strided<const float> weights;       // of the sum; absent: 1
  Strided<std::int32_t> invalid_ids;  // may be absent
  AnyStrided out;

  MOEGRAPH_HD const Matrices& first() const { return matrices[0]; }

  // The only reader of ids: nothing becomes an index without passing here.
  static constexpr int kDropped = -1;
  static constexpr int kInvalid = -2;
  MOEGRAPH_HD int expert_of(int row, int pick) const {
    const std::int64_t id = ids ? ids.integer(row, pick) : 0;
    if (mask.padded(row) || id == -1) return kDropped;
    return id >= 0 && id < first().experts ? static_cast<int>(id) : kInvalid;
  }

  MOEGRAPH_HD float weight_of(int row, int pick) const {
    return weights.data != nullptr ? weights(row, pick) : 1.0F;
  }
};

struct DequantizeParams {
  Matrices matrices;
  AnyStrided out;

  MOEGRAPH_HD int words() const { return matrices.row_bytes / 4; }

  template <Format F>
  MOEGRAPH_HD void write_word(int expert, int output, int index) const {
    const Scales& scales = matrices.scales;
    const float scale = scales.of_word(scales.row(expert, output), index);
    const auto codes = decode<F>(matrices.word<F>(matrices.weights.row(expert, output), index));
    const std::int64_t row = std::int64_t{expert} * matrices.outputs + output;
    MOEGRAPH_UNROLL
    for (int at = 0; at < per_word(F); ++at) {
      out.set_real(row, index * per_word(F) + at, codes[at] * scale);
    }
  }
};

void run_on_cpu(const ProductParams& params, const Threads& threads);
void run_on_gpu(const ProductParams& params, Stream stream);
void run_on_cpu(const DequantizeParams& params, const Threads& threads);
void run_on_gpu(const DequantizeParams& params, Stream stream);

}  // namespace moegraph::detail
