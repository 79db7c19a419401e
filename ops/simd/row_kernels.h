#pragma once

// The inner loops of the CPU path. The operations are written once above this table, and every
// implementation of it gives the same bits.

#include <cstdint>
#include <vector>

#include "math/mass.h"
#include "math/order.h"
#include "math/summary.h"
#include "moegraph/detail/strided.h"

namespace moegraph::detail {

// The most values that `mass` takes at once.
inline constexpr int kMaxMassRun = 4096;

struct RowKernels {
  const char* name;

  // From float16 or bfloat16.
  void (*widen)(DType dtype, const void* source, int size, float* out);
  Summary (*summarize)(const float* values, int size);

  // The mass of the values at or above `floor`, once capped.
  Mass (*mass)(const float* values, int size, float floor, Softmax softmax);
  // Writes the indices of the values at or above `floor`, and returns their number.
  int (*find)(const float* values, int size, float floor, int* indices);

  void (*softmax)(const float* logits, int size, Softmax softmax, float total, float* out);
  void (*sigmoid)(const float* logits, int size, float* out);
  void (*keys)(const float* values, int size, Key* out);
  // The first index of the greatest key.
  int (*best)(const Key* keys, int size);

  // sums += weight * values
  void (*accumulate)(const float* values, int size, float weight, float* sums);
};

extern const RowKernels kPortableKernels;
extern const RowKernels kAvx2Kernels;  // on x86-64 only

// Those that this processor can run, fastest first.
std::vector<const RowKernels*> supported_row_kernels();

const RowKernels& row_kernels();
void use_row_kernels(const RowKernels& kernels);

// The start of a row as contiguous floats: in place if it is that already, else in `scratch`.
const float* float_row(const AnyStrided& tensor, std::int64_t row, int size,
                       std::vector<float>& scratch);

// How many rows of `row_size` elements repay the waking of another thread.
inline std::int64_t rows_per_task(std::int64_t row_size) { return 16384 / (row_size + 1) + 1; }

}  // namespace moegraph::detail
