#pragma once

// The inner loops of the CPU path. The operations are written once above this table, and every
// implementation of it gives the same bits.

#include <cstdint>
#include <vector>

#include "math/mass.h"
#include "math/order.h"
#include "math/summary.h"
#include "math/weights.h"
#include "moegraph/detail/strided.h"
#include "sample/race.h"

namespace moegraph::detail {

// The most values that `mass` takes at once.
inline constexpr int kMaxMassRun = 4096;

// A kernel that keeps some of its input may write this many elements past those that it keeps:
// the widest vector.
inline constexpr int kSpill = 16;

struct Sides {
  int above;
  int below;
};

struct TwoKeys {
  Key first;
  Key second;
};

inline constexpr int kToSecondCache = 2;  // a prefetch's locality, for what is not needed soon

// Some inputs times some contiguous rows of weights, summed as math/weights.h says.
struct RowProduct {
  Format format;
  const char* weights;
  std::int64_t row_stride;  // in bytes
  int row_bytes;
  int outputs;
  const char* next_weights;  // only prefetched: of the next product, or null
  int prefetch_bytes;        // of lines on their way, in all streams together; may be 0

  // Of quantised weights: [outputs, blocks] and kSpill more, and the block of each word up to a
  // whole step.
  const float* scales;
  int blocks;
  const int* block_of_word;
  // The stored scales of a later product, which are prefetched during this one's arithmetic.
  const char* upcoming;
  int upcoming_bytes;

  // Each is padded with zeros to whole steps of kPartialSums words. A step holds what meets the
  // first weight of each of its words, then what meets the second, and so on.
  const float* const* inputs;
  int count;
  // For each input, from `first_sum` on: a sum for each output.
  float* const* sums;
  int first_sum;
};

struct RowKernels {
  const char* name;

  // From float16 or bfloat16.
  void (*widen)(DType dtype, const void* source, int size, float* out);
  // To float32, float16 or bfloat16, as from_float does.
  void (*narrow)(const float* values, int size, DType dtype, void* out);
  Summary (*summarize)(const float* values, int size);

  Mass (*mass)(const float* values, int size, Softmax softmax);
  void (*softmax)(const float* logits, int size, Softmax softmax, float total, float* out);
  void (*sigmoid)(const float* logits, int size, float* out);
  void (*sqrt_softplus)(const float* logits, int size, float* out);
  // sums += weight * values
  void (*accumulate)(const float* values, int size, float weight, float* sums);
  // The same, with one rounding.
  void (*multiply_add)(const float* values, int size, float weight, float* sums);
  // The same for each of `count` contiguous rows in turn, with a weight of its own.
  void (*add_rows)(const float* rows, int count, int size, const float* weights, float* sums);
  void (*multiply)(const RowProduct& job);

  // Both return how many values are at or above `floor`. One writes their indices, and is for
  // when they are few; the other writes the values, capped.
  int (*find)(const float* values, int size, float floor, int* indices);
  int (*keep)(const float* values, int size, float floor, float* out);
  // Copies the values above `pivot` to `above`, and moves those below it to the front.
  Sides (*partition)(float* values, int size, float pivot, float* above);
  // Copies the values, with -Inf for each that is not at or above `floor`.
  void (*cut_off)(const float* values, int size, float floor, float* out);

  // Noise::words of `size` ids from `first` on. `out` has room for kSpill more.
  void (*noise)(const Noise& noise, Noise::Level level, int first, int size, RandomWords* out);

  void (*keys)(const float* values, int size, Key* out);
  // Those of biased_rank_value.
  void (*biased_keys)(const float* logits, const float* biased_scores, int size, Key* out);
  TwoKeys (*best_two)(const Key* keys, int size);
  // The indices of the k greatest keys, best first. At least k are not kNoKey. Spoils `keys`.
  void (*top)(Key* keys, int size, int k, int* picks);
};

extern const RowKernels kPortableKernels;
extern const RowKernels kVectorKernels;  // on x86-64 and aarch64 only
// On x86-64 only: kVectorKernels, with this for `multiply`.
extern const RowKernels kAvx512Kernels;
void multiply_with_avx512(const RowProduct& job);

// Those that this processor can run, fastest first.
std::vector<const RowKernels*> supported_row_kernels();

const RowKernels& row_kernels();
void use_row_kernels(const RowKernels& kernels);

// Part of a row as contiguous floats: in place if it is that already, else in `scratch`.
inline const float* float_run(const AnyStrided& tensor, std::int64_t row, int first, int size,
                              float* scratch) {
  if (tensor.layout.column_stride != 1) {
    for (int i = 0; i < size; ++i) scratch[i] = tensor.real(row, first + i);
    return scratch;
  }
  if (tensor.dtype == DType::kFloat32) return tensor.address<float>(row, first);
  row_kernels().widen(tensor.dtype, tensor.address<std::uint16_t>(row, first), size, scratch);
  return scratch;
}

// The reverse of float_run.
inline void write_run(const float* values, int size, const AnyStrided& tensor, std::int64_t row,
                      int first) {
  if (tensor.layout.column_stride != 1) {
    for (int i = 0; i < size; ++i) tensor.set_real(row, first + i, values[i]);
    return;
  }
  char* const start = tensor.layout.data + tensor.layout.offset(row, first) * size_of(tensor.dtype);
  row_kernels().narrow(values, size, tensor.dtype, start);
}

// RowProduct::prefetch_bytes for this processor.
int best_prefetch_bytes();

// How many rows of `row_size` elements repay the waking of another thread.
inline std::int64_t rows_per_task(std::int64_t row_size) { return 16384 / (row_size + 1) + 1; }

}  // namespace moegraph::detail
