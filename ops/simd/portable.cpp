// Plain loops over the arithmetic that the CUDA kernels use. They also finish some SIMD loops.

#include <algorithm>
#include <cstring>

#include "gate/params.h"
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

void narrow(const float* values, int size, DType dtype, void* out) {
  with_float_type(dtype, [&]<class T>(T) {
    std::transform(values, values + size, static_cast<T*>(out), from_float<T>);
  });
}

Summary summarize(const float* values, int size) {
  Summary summary;
  for (int i = 0; i < size; ++i) summary.add(values[i]);
  return summary;
}

Mass mass(const float* values, int size, Softmax softmax) {
  Mass sum = 0;
  for (int i = 0; i < size; ++i) sum += softmax.mass(values[i]);
  return sum;
}

void softmax(const float* logits, int size, Softmax softmax, float total, float* out) {
  for (int i = 0; i < size; ++i) out[i] = softmax.weight(logits[i]) / total;
}

void sigmoid(const float* logits, int size, float* out) {
  for (int i = 0; i < size; ++i) out[i] = detail::sigmoid(logits[i]);
}

void sqrt_softplus(const float* logits, int size, float* out) {
  for (int i = 0; i < size; ++i) out[i] = detail::sqrt_softplus(logits[i]);
}

void accumulate(const float* values, int size, float weight, float* sums) {
  for (int i = 0; i < size; ++i) sums[i] += weight * values[i];
}

void multiply_add(const float* values, int size, float weight, float* sums) {
  for (int i = 0; i < size; ++i) sums[i] = fmaf(values[i], weight, sums[i]);
}

void add_rows(const float* rows, int count, int size, const float* weights, float* sums) {
  for (int row = 0; row < count; ++row, rows += size) multiply_add(rows, size, weights[row], sums);
}

template <Format F>
float dot(const RowProduct& job, int output, const float* input) {
  const char* const row = job.weights + output * job.row_stride;
  std::array<float, kPartialSums> sums{};
  for (int part = 0; part < kPartialSums; ++part) {
    for (int word = part; 4 * word < job.row_bytes; word += kPartialSums) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, row + std::int64_t{4} * word, std::min(4, job.row_bytes - 4 * word));
      WordValues<F> x;
      for (int at = 0; at < per_word(F); ++at) {
        x[at] = input[(word - part) * per_word(F) + at * kPartialSums + part];
      }
      const float scale =
          is_quantized(F) ? job.scales[output * job.blocks + job.block_of_word[word]] : 1;
      sums[part] = add_word<F>(sums[part], decode<F>(bits), x, scale);
    }
  }
  return add_pairwise(sums);
}

void multiply(const RowProduct& job) {
  with_format(job.format, [&]<Format F> {
    for (int output = 0; output < job.outputs; ++output) {
      for (int n = 0; n < job.count; ++n) {
        job.sums[n][job.first_sum + output] = dot<F>(job, output, job.inputs[n]);
      }
    }
  });
}

int find(const float* values, int size, float floor, int* indices) {
  int count = 0;
  for (int i = 0; i < size; ++i) {
    if (values[i] >= floor) indices[count++] = i;
  }
  return count;
}

int keep(const float* values, int size, float floor, float* out) {
  int count = 0;
  for (int i = 0; i < size; ++i) {
    if (values[i] >= floor) out[count++] = capped(values[i]);
  }
  return count;
}

Sides partition(float* values, int size, float pivot, float* above) {
  Sides sides{};
  for (int i = 0; i < size; ++i) {
    if (values[i] > pivot) above[sides.above++] = values[i];
    if (values[i] < pivot) values[sides.below++] = values[i];
  }
  return sides;
}

void cut_off(const float* values, int size, float floor, float* out) {
  for (int i = 0; i < size; ++i) out[i] = values[i] >= floor ? values[i] : -kInfinity;
}

void noise(const Noise& noise, Noise::Level level, int first, int size, RandomWords* out) {
  for (int i = 0; i < size; ++i) out[i] = noise.words(level, first + i);
}

void keys(const float* values, int size, Key* out) {
  for (int i = 0; i < size; ++i) out[i] = key_of(values[i]);
}

void biased_keys(const float* logits, const float* biased_scores, int size, Key* out) {
  for (int i = 0; i < size; ++i) out[i] = key_of(biased_rank_value(logits[i], biased_scores[i]));
}

TwoKeys best_two(const Key* keys, int size) {
  TwoKeys best{kNoKey, kNoKey};
  for (int i = 0; i < size; ++i) {
    best = {std::max(best.first, keys[i]), std::max(best.second, std::min(best.first, keys[i]))};
  }
  return best;
}

void top(Key* keys, int size, int k, int* picks) {
  for (int pick = 0; pick < k; ++pick) {
    picks[pick] = static_cast<int>(std::max_element(keys, keys + size) - keys);
    keys[picks[pick]] = kNoKey;
  }
}

}  // namespace
}  // namespace portable

const RowKernels kPortableKernels = {
    .name = "portable",
    .widen = portable::widen,
    .narrow = portable::narrow,
    .summarize = portable::summarize,
    .mass = portable::mass,
    .softmax = portable::softmax,
    .sigmoid = portable::sigmoid,
    .sqrt_softplus = portable::sqrt_softplus,
    .accumulate = portable::accumulate,
    .multiply_add = portable::multiply_add,
    .add_rows = portable::add_rows,
    .multiply = portable::multiply,
    .find = portable::find,
    .keep = portable::keep,
    .partition = portable::partition,
    .cut_off = portable::cut_off,
    .noise = portable::noise,
    .keys = portable::keys,
    .biased_keys = portable::biased_keys,
    .best_two = portable::best_two,
    .top = portable::top,
};

}  // namespace moegraph::detail
