// Plain loops over the arithmetic that the CUDA kernels use. They also finish the SIMD loops.

#include <algorithm>

#include "math/scores.h"
#include "simd/row_kernels.h"

namespace moegraph::detail {
namespace portable {
namespace {

void widen(DType dtype, const void* source, int size, float* out) {
  with_float_type(dtype, [&]<class T>(T) {
    for (int i = 0; i < size; ++i) out[i] = to_float(static_cast<const T*>(source)[i]);
  });
}

Summary summarize(const float* values, int size) {
  Summary summary;
  for (int i = 0; i < size; ++i) summary.add(values[i]);
  return summary;
}

Mass mass(const float* values, int size, float floor, Softmax softmax) {
  Mass sum = 0;
  for (int i = 0; i < size; ++i) sum += capped(values[i]) >= floor ? softmax.mass(values[i]) : 0;
  return sum;
}

int find(const float* values, int size, float floor, int* indices) {
  int count = 0;
  for (int i = 0; i < size; ++i) {
    if (values[i] >= floor) indices[count++] = i;
  }
  return count;
}

void softmax(const float* logits, int size, Softmax softmax, float total, float* out) {
  for (int i = 0; i < size; ++i) out[i] = softmax.weight(logits[i]) / total;
}

void sigmoid(const float* logits, int size, float* out) {
  for (int i = 0; i < size; ++i) out[i] = detail::sigmoid(logits[i]);
}

void keys(const float* values, int size, Key* out) {
  for (int i = 0; i < size; ++i) out[i] = key_of(values[i]);
}

int best(const Key* keys, int size) {
  return static_cast<int>(std::max_element(keys, keys + size) - keys);
}

void accumulate(const float* values, int size, float weight, float* sums) {
  for (int i = 0; i < size; ++i) sums[i] += weight * values[i];
}

}  // namespace
}  // namespace portable

const RowKernels kPortableKernels = {"portable",          portable::widen, portable::summarize,
                                     portable::mass,      portable::find,  portable::softmax,
                                     portable::sigmoid,   portable::keys,  portable::best,
                                     portable::accumulate};

}  // namespace moegraph::detail
