#include "experts/multiplier.h"

#include <algorithm>

#include "simd/row_kernels.h"

namespace moegraph::detail {
namespace {

constexpr int kBytesPerCall = 256 << 10;  // of weights, which stay in the cache for more inputs
constexpr int kPairsPerStridedJob = 8;

// E8M0's scales.
const std::array<float, 256> kPowers = [] {
  std::array<float, 256> powers;
  for (unsigned bits = 0; bits < powers.size(); ++bits)
    powers[bits] = scale_of(bits, DType::kUInt8);
  return powers;
}();

// Whether an expert's rows have scales of their own, all side by side.
bool is_one_run(const Scales& scales) {
  const int bytes = size_of(scales.dtype);
  return scales.height == 1 && scales.cube.column_stride == bytes &&
         scales.cube.row_stride == std::int64_t{bytes} * scales.blocks;
}

void read_scales(const Scales& scales, int expert, int first_output, int outputs, float* out) {
  const int bytes = size_of(scales.dtype);
  const int size = outputs * scales.blocks;
  const char* const first = scales.row(expert, first_output);
  if (is_one_run(scales) && bytes == 2) {
    row_kernels().widen(scales.dtype, first, size, out);
  } else if (is_one_run(scales) && bytes == 1) {
    for (int i = 0; i < size; ++i) out[i] = kPowers[static_cast<std::uint8_t>(first[i])];
  } else {
    for (int output = first_output; output < first_output + outputs; ++output) {
      const char* const row = scales.row(expert, output);
      for (int block = 0; block < scales.blocks; ++block) {
        *out++ = scale_of(scales.bits(row, block), scales.dtype);
      }
    }
  }
}

// One cache line of the page tables maps 32 KiB, and the product would wait for each in turn.
// Prefetching a weight in every 32 KiB first makes those waits overlap.
void prefetch_page_tables(const char* weights, std::int64_t bytes) {
  constexpr std::int64_t kCoveredBytes = 32 << 10;
  constexpr std::int64_t kMostBytes = 4 << 20;  // Further lines would be evicted before their use.
  for (std::int64_t at = kCoveredBytes; at < std::min(bytes, kMostBytes); at += kCoveredBytes) {
    __builtin_prefetch(weights + at, 0, kToSecondCache);
  }
}

}  // namespace

void arrange(const Matrices& matrices, const AnyStrided& x, std::int64_t row, float* scratch,
             float* target) {
  const std::int64_t size = arranged_size(matrices);
  const float* values = float_run(x, row, 0, matrices.inputs, scratch);
  if (values != scratch) std::copy_n(values, matrices.inputs, scratch);
  std::fill(scratch + matrices.inputs, scratch + size, 0.0F);
  with_format(matrices.format, [&]<Format F> {
    for (std::int64_t step = 0; step < size; step += per_word(F) * kPartialSums) {
      for (int at = 0; at < per_word(F); ++at) {
        for (int word = 0; word < kPartialSums; ++word) {
          target[step + at * kPartialSums + word] = scratch[step + word * per_word(F) + at];
        }
      }
    }
  });
}

Multiplier::Multiplier(const Matrices& matrices)
    : m_(matrices),
      outputs_per_call_(
          std::min(kMostOutputs, round_up(ceil_div(kBytesPerCall, m_.row_bytes), 4))) {
  if (m_.scales.blocks == 0) return;
  // NOLINTNEXTLINE(*-avoid-c-arrays)
  scales_ = std::make_unique_for_overwrite<float[]>(outputs_per_call_ * m_.scales.blocks + kSpill);
  const int words = m_.row_bytes / 4;
  block_of_word_.resize(round_up(words, kPartialSums));
  for (int word = 0; word < std::ssize(block_of_word_); ++word) {
    block_of_word_[word] = m_.scales.by_words.divide(std::min(word, words - 1));
  }
}

void Multiplier::run(const Job& job) {
  if (m_.has_contiguous_rows) return by_rows(job);
  for (std::size_t at = 0; at < job.inputs.size(); at += kPairsPerStridedJob) {
    const auto count = std::min<std::size_t>(kPairsPerStridedJob, job.inputs.size() - at);
    by_columns({job.expert, job.first_output, job.outputs, job.inputs.subspan(at, count),
                job.sums.subspan(at, count)});
  }
}

void Multiplier::by_rows(const Job& job) {
  // One input reads no weight twice, and longer runs of memory are faster.
  const bool is_one_call = job.inputs.size() == 1 && m_.scales.blocks == 0;
  const int most = is_one_call ? job.outputs : outputs_per_call_;
  for (int done = 0; done < job.outputs; done += most) {
    const int first = job.first_output + done;
    const int outputs = std::min(most, job.outputs - done);
    if (m_.scales.blocks > 0) {
      read_scales(m_.scales, job.expert, first, outputs, scales_.get());
      std::fill_n(&scales_[std::int64_t{outputs} * m_.scales.blocks], kSpill, 0.0F);
    }
    const std::span<const char> upcoming = scales_after(job, done + outputs);
    const bool is_last = done + outputs == job.outputs;
    const char* const next =
        is_last ? job.next_weights : m_.weights.row(job.expert, first + outputs);
    const char* const weights = m_.weights.row(job.expert, first);
    prefetch_page_tables(weights, outputs * m_.weights.row_stride);
    row_kernels().multiply({.format = m_.format,
                            .weights = weights,
                            .row_stride = m_.weights.row_stride,
                            .row_bytes = m_.row_bytes,
                            .outputs = outputs,
                            .next_weights = next,
                            .prefetch_bytes = best_prefetch_bytes(),
                            .scales = scales_.get(),
                            .blocks = m_.scales.blocks,
                            .block_of_word = block_of_word_.data(),
                            .upcoming = upcoming.data(),
                            .upcoming_bytes = static_cast<int>(upcoming.size()),
                            .inputs = job.inputs.data(),
                            .count = static_cast<int>(job.inputs.size()),
                            .sums = job.sums.data(),
                            .first_sum = done});
  }
}

// The scales that the next product reads, once `done` of the job's outputs are: the job's own, or
// else the next expert's first. Straight from memory, they take a third as long as their product.
std::span<const char> Multiplier::scales_after(const Job& job, int done) const {
  const int expert = done < job.outputs ? job.expert : job.next_expert;
  if (expert < 0 || !is_one_run(m_.scales)) return {};
  const int first = done % job.outputs;
  const int outputs = std::min(outputs_per_call_, job.outputs - first);
  return {m_.scales.row(expert, job.first_output + first),
          static_cast<std::size_t>(outputs * m_.scales.cube.row_stride)};
}

// For plain weights with any strides, and quick for transposed ones: each input adds a multiple
// of its column to one partial sum of all the outputs.
void Multiplier::by_columns(const Job& job) {
  const DType dtype = m_.format == Format::kFloat32   ? DType::kFloat32
                      : m_.format == Format::kFloat16 ? DType::kFloat16
                                                      : DType::kBFloat16;
  const int in_word = per_word(m_.format);
  AnyStrided columns;
  columns.dtype = dtype;
  columns.layout.data = const_cast<char*>(m_.weights.row(job.expert, 0));
  columns.layout.row_stride = m_.weights.column_stride / size_of(dtype);
  columns.layout.column_stride = m_.weights.row_stride / size_of(dtype);

  const std::size_t size = job.inputs.size() * job.outputs;  // of one partial sum, for all
  partial_sums_.assign(size * kPartialSums + job.outputs, 0.0F);
  float* const widened = &partial_sums_[size * kPartialSums];
  for (int part = 0; part < kPartialSums; ++part) {
    for (int step = 0; step < m_.inputs; step += kPartialSums * in_word) {
      for (int at = 0; at < in_word && step + part * in_word + at < m_.inputs; ++at) {
        const float* column =
            float_run(columns, step + part * in_word + at, job.first_output, job.outputs, widened);
        float* sums = &partial_sums_[part * size];
        for (const float* input : job.inputs) {
          row_kernels().multiply_add(column, job.outputs, input[step + at * kPartialSums + part],
                                     sums);
          sums += job.outputs;
        }
      }
    }
  }
  for (int apart = 1; apart < kPartialSums; apart *= 2) {
    for (int part = 0; part < kPartialSums; part += 2 * apart) {
      row_kernels().accumulate(&partial_sums_[(part + apart) * size], static_cast<int>(size), 1,
                               &partial_sums_[part * size]);
    }
  }
  for (std::size_t n = 0; n < job.sums.size(); ++n) {
    std::copy_n(&partial_sums_[n * job.outputs], job.outputs, job.sums[n]);
  }
}

}  // namespace moegraph::detail
