// Threads share out the outputs. Each multiplies the pairs of one expert together, so that they
// share their loads, and then activates its products or sums each row's in pick order.

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "experts/params.h"
#include "simd/row_kernels.h"

namespace moegraph::detail {
namespace {

// These bound the scratch memory. None changes a result.
constexpr int kPairsPerChunk = 1024;
constexpr int kOutputsPerRun = 1024;
constexpr int kBytesPerCall = 256 << 10;  // of weights, which stay in the cache for more inputs
constexpr int kPairsPerStridedJob = 8;

constexpr int kOutputsPerItem = 16;  // of parallel_for

// Uninitialised floats that start on a cache line.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(std::int64_t size)
      : lines_(std::make_unique_for_overwrite<Line[]>(ceil_div<std::int64_t>(size, 16))) {}

  float* at(std::int64_t index) const { return reinterpret_cast<float*>(lines_.get()) + index; }

 private:
  struct alignas(64) Line {
    std::array<float, 16> floats;
  };
  std::unique_ptr<Line[]> lines_;  // NOLINT(*-avoid-c-arrays)
};

// The pairs of some rows, and their inputs as RowProduct wants them. Pairs count from its first.
class Chunk {
 public:
  Chunk(const ProductParams& p, int first, int count)
      : first_row(first),
        rows(count),
        p_(p),
        per_word_(with_format(p.first().format, []<Format F> { return kPerWord<F>; })),
        input_size_(round_up(p.first().inputs, per_word_ * kPartialSums)),
        inputs_(input_size_ * count * (p.x_is_by_pair ? p.k : 1)) {
    experts.reserve(static_cast<std::size_t>(rows) * p.k);
    by_expert.reserve(experts.capacity());
    const Scratch widened(input_size_);
    for (int row = 0; row < rows; ++row) {
      bool has_input = false;
      for (int pick = 0; pick < p.k; ++pick) {
        const int pair = row * p.k + pick;
        if (experts.emplace_back(p.expert_of(first_row + row, pick)) < 0) continue;
        by_expert.push_back(pair);
        if (p.x_is_by_pair || !has_input) arrange_input(pair, widened.at(0));
        has_input = true;
      }
    }
    std::ranges::sort(by_expert, {}, [&](int pair) { return experts[pair]; });
  }

  float* input(int pair) const { return inputs_.at(input_size_ * input_row(pair)); }

  int first_row;
  int rows;
  std::vector<int> experts;    // of each pair; negative if it is dropped
  std::vector<int> by_expert;  // the other pairs

 private:
  int input_row(int pair) const { return p_.x_is_by_pair ? pair : pair / p_.k; }

  void arrange_input(int pair, float* scratch) const {
    const int size = p_.first().inputs;
    const float* values = float_run(p_.x, input_row(first_row * p_.k + pair), 0, size, scratch);
    if (values != scratch) std::copy_n(values, size, scratch);
    std::fill(scratch + size, scratch + input_size_, 0.0F);
    with_format(p_.first().format, [&, target = input(pair)]<Format F> {
      for (std::int64_t step = 0; step < input_size_; step += kPerWord<F> * kPartialSums) {
        for (int at = 0; at < kPerWord<F>; ++at) {
          for (int word = 0; word < kPartialSums; ++word) {
            target[step + at * kPartialSums + word] = scratch[step + word * kPerWord<F> + at];
          }
        }
      }
    });
  }

  const ProductParams& p_;
  int per_word_;
  std::int64_t input_size_;
  Scratch inputs_;
};

// The pairs of one expert, and a run of its outputs.
struct Job {
  int expert;
  int first_output;
  int outputs;
  std::span<const float* const> inputs;
  std::span<float*> sums;  // for each input, `outputs` of them
};

const std::array<float, 256> kPowers = [] {
  std::array<float, 256> powers;
  for (unsigned bits = 0; bits < powers.size(); ++bits)
    powers[bits] = scale_of(bits, DType::kUInt8);
  return powers;
}();

void read_scales(const Scales& scales, int expert, int first_output, int outputs, float* out) {
  const int bytes = size_of(scales.dtype);
  const bool is_one_run = scales.height == 1 && scales.cube.column_stride == bytes &&
                          scales.cube.row_stride == std::int64_t{bytes} * scales.blocks;
  const int size = outputs * scales.blocks;
  const char* const first = scales.row(expert, first_output);
  if (is_one_run && bytes == 2) {
    row_kernels().widen(scales.dtype, first, size, out);
  } else if (is_one_run && bytes == 1) {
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

// Multiplies by one projection, on one thread.
class Multiplier {
 public:
  explicit Multiplier(const Matrices& matrices)
      : m_(matrices),
        outputs_per_call_(
            std::min(kOutputsPerRun, round_up(ceil_div(kBytesPerCall, m_.row_bytes), 4))) {
    if (m_.scales.blocks == 0) return;
    scales_ = Scratch(outputs_per_call_ * m_.scales.blocks + kSpill);
    const int words = m_.row_bytes / 4;
    for (int word = 0; word < round_up(words, kPartialSums); ++word) {
      block_of_word_.push_back(m_.scales.by_words.divide(std::min(word, words - 1)));
    }
  }

  void run(const Job& job) {
    if (m_.has_contiguous_rows) return by_rows(job);
    for (std::size_t at = 0; at < job.inputs.size(); at += kPairsPerStridedJob) {
      const auto count = std::min<std::size_t>(kPairsPerStridedJob, job.inputs.size() - at);
      by_columns({job.expert, job.first_output, job.outputs, job.inputs.subspan(at, count),
                  job.sums.subspan(at, count)});
    }
  }

 private:
  void by_rows(const Job& job) {
    for (int done = 0; done < job.outputs; done += outputs_per_call_) {
      const int first = job.first_output + done;
      const int outputs = std::min(outputs_per_call_, job.outputs - done);
      if (m_.scales.blocks > 0) {
        read_scales(m_.scales, job.expert, first, outputs, scales_.at(0));
        std::fill_n(scales_.at(std::int64_t{outputs} * m_.scales.blocks), kSpill, 0.0F);
      }
      row_kernels().multiply({.format = m_.format,
                              .weights = m_.weights.row(job.expert, first),
                              .row_stride = m_.weights.row_stride,
                              .row_bytes = m_.row_bytes,
                              .outputs = outputs,
                              .scales = scales_.at(0),
                              .blocks = m_.scales.blocks,
                              .block_of_word = block_of_word_.data(),
                              .inputs = job.inputs.data(),
                              .count = static_cast<int>(job.inputs.size()),
                              .sums = job.sums.data(),
                              .first_sum = done});
    }
  }

  // For plain weights with any strides, and quick for transposed ones: each input adds a multiple
  // of its column to one partial sum of all the outputs.
  void by_columns(const Job& job) {
    const DType dtype = m_.format == Format::kFloat32   ? DType::kFloat32
                        : m_.format == Format::kFloat16 ? DType::kFloat16
                                                        : DType::kBFloat16;
    const int per_word = 4 / size_of(dtype);
    AnyStrided columns;
    columns.dtype = dtype;
    columns.layout.data = const_cast<char*>(m_.weights.row(job.expert, 0));
    columns.layout.row_stride = m_.weights.column_stride / size_of(dtype);
    columns.layout.column_stride = m_.weights.row_stride / size_of(dtype);

    const std::size_t size = job.inputs.size() * job.outputs;  // of one partial sum, for all
    partial_sums_.assign(size * kPartialSums + job.outputs, 0.0F);
    float* const widened = &partial_sums_[size * kPartialSums];
    for (int part = 0; part < kPartialSums; ++part) {
      for (int step = 0; step < m_.inputs; step += kPartialSums * per_word) {
        for (int at = 0; at < per_word && step + part * per_word + at < m_.inputs; ++at) {
          const float* column = float_run(columns, step + part * per_word + at, job.first_output,
                                          job.outputs, widened);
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

  const Matrices& m_;
  int outputs_per_call_;
  Scratch scales_;
  std::vector<int> block_of_word_;
  std::vector<float> partial_sums_;
};

// Interleaved gate and up are read as one matrix.
std::optional<Matrices> interleaved(const ProductParams& p) {
  if (!p.is_interleaved) return std::nullopt;
  Matrices both = p.first();
  both.weights.row_stride /= 2;
  both.outputs *= 2;
  return both;
}

// One thread's part of a chunk.
class Worker {
 public:
  Worker(const ProductParams& p, const Chunk& chunk, int most_outputs)
      : p_(p),
        chunk_(chunk),
        interleaved_(interleaved(p)),
        run_size_(round_up(most_outputs, kOutputsPerItem)),
        pair_size_(p.is_gated ? 2 * run_size_ : run_size_),
        products_(pair_size_ * std::ssize(chunk.experts)),
        values_(2 * run_size_) {
    multipliers_.emplace_back(interleaved_ ? *interleaved_ : p.first());
    if (p.is_gated && !interleaved_) multipliers_.emplace_back(p.matrices[1]);
  }

  void run(int first_output, int outputs) {
    const std::vector<int>& pairs = chunk_.by_expert;
    for (auto first = pairs.begin(); first != pairs.end();) {
      const int expert = chunk_.experts[*first];
      const auto last = std::find_if(first, pairs.end(),
                                     [&](int pair) { return chunk_.experts[pair] != expert; });
      multiply(expert, {first, last}, first_output, outputs);
      first = last;
    }
    if (p_.activates) {
      for (const int pair : pairs) activate(pair, first_output, outputs);
    } else {
      for (int row = 0; row < chunk_.rows; ++row) sum_picks(row, first_output, outputs);
    }
  }

 private:
  float* products(int pair, int matrix = 0) const {
    return products_.at(pair * pair_size_ + matrix * run_size_);
  }

  void multiply(int expert, std::span<const int> pairs, int first_output, int outputs) {
    const int times = interleaved_ ? 2 : 1;
    for (int matrix = 0; matrix < std::ssize(multipliers_); ++matrix) {
      inputs_.clear();
      sums_.clear();
      for (const int pair : pairs) {
        inputs_.push_back(chunk_.input(pair));
        sums_.push_back(products(pair, matrix));
      }
      multipliers_[matrix].run({expert, first_output * times, outputs * times, inputs_, sums_});
    }
    for (const int pair : pairs) {
      if (interleaved_) std::copy_n(products(pair), 2 * outputs, values_.at(0));
      for (int matrix = 0; matrix < (p_.is_gated ? 2 : 1); ++matrix) {
        const Matrices matrices = p_.matrices[matrix];  // a copy, which no store can change
        float* const sums = products(pair, matrix);
        for (int i = 0; interleaved_ && i < outputs; ++i) sums[i] = *values_.at(2 * i + matrix);
        for (int i = 0; i < outputs; ++i)
          sums[i] = matrices.biased(sums[i], expert, first_output + i);
      }
    }
  }

  void activate(int pair, int first_output, int outputs) const {
    const Activator activator = p_.activator;
    const float* const gate = products(pair);
    float* const hidden = values_.at(0);
    for (int i = 0; i < outputs; ++i) hidden[i] = activator.sigmoid_input(gate[i]);
    row_kernels().sigmoid(hidden, outputs, hidden);
    for (int i = 0; i < outputs; ++i) hidden[i] = activator.activated(gate[i], hidden[i]);
    if (p_.is_gated) {
      const float* const up = products(pair, 1);
      for (int i = 0; i < outputs; ++i) hidden[i] *= activator.factor(up[i]);
    }
    write_run(hidden, outputs, p_.out, chunk_.first_row * p_.k + pair, first_output);
  }

  void sum_picks(int row, int first_output, int outputs) const {
    float* const sums = values_.at(0);
    std::fill_n(sums, outputs, 0.0F);
    for (int pick = 0; pick < p_.k; ++pick) {
      const int pair = row * p_.k + pick;
      if (chunk_.experts[pair] < 0) continue;
      row_kernels().accumulate(products(pair), outputs, p_.weight_of(chunk_.first_row + row, pick),
                               sums);
    }
    write_run(sums, outputs, p_.out, chunk_.first_row + row, first_output);
  }

  const ProductParams& p_;
  const Chunk& chunk_;
  std::optional<Matrices> interleaved_;
  std::int64_t run_size_;
  std::int64_t pair_size_;
  Scratch products_;
  Scratch values_;
  std::vector<Multiplier> multipliers_;
  std::vector<const float*> inputs_;
  std::vector<float*> sums_;
};

}  // namespace

void run_on_cpu(const ProductParams& p, const Threads& threads) {
  const int outputs = p.first().outputs;
  const int rows_per_chunk = kPairsPerChunk / p.k;
  for (int first_row = 0; first_row < p.rows; first_row += rows_per_chunk) {
    const Chunk chunk(p, first_row, std::min(rows_per_chunk, p.rows - first_row));
    const auto work = [&](std::int64_t begin, std::int64_t end) {
      const auto first = static_cast<int>(begin * kOutputsPerItem);
      const int last = std::min(static_cast<int>(end * kOutputsPerItem), outputs);
      Worker worker(p, chunk, std::min(last - first, kOutputsPerRun));
      for (int at = first; at < last; at += kOutputsPerRun) {
        worker.run(at, std::min(last - at, kOutputsPerRun));
      }
    };
    const std::int64_t item_size = std::ssize(chunk.by_expert) * p.first().inputs;
    threads.parallel_for(ceil_div(outputs, kOutputsPerItem), rows_per_task(item_size * 4), work);
    for (int row = 0; p.invalid_ids.data != nullptr && row < chunk.rows; ++row) {
      const auto picks = std::span(chunk.experts).subspan(static_cast<std::size_t>(row) * p.k, p.k);
      p.invalid_ids(first_row + row) =
          static_cast<std::int32_t>(std::ranges::count(picks, ProductParams::kInvalid));
    }
  }
}

void run_on_cpu(const DequantizeParams& params, const Threads& threads) {
  const auto work = [&](std::int64_t begin, std::int64_t end) {
    const DequantizeParams p = params;  // a copy, which no store can change
    with_format(p.matrices.format, [&]<Format F> {
      if constexpr (kIsQuantized<F>) {
        for (std::int64_t row = begin; row < end; ++row) {
          const auto expert = static_cast<int>(row / p.matrices.outputs);
          const auto output = static_cast<int>(row % p.matrices.outputs);
          for (int word = 0; word < p.words(); ++word) p.write_word<F>(expert, output, word);
        }
      }
    });
  };
  const Matrices& matrices = params.matrices;
  threads.parallel_for(std::int64_t{matrices.experts} * matrices.outputs,
                       rows_per_task(matrices.inputs), work);
}

}  // namespace moegraph::detail
