#pragma once

// The CPU's product of a few inputs with one expert's matrix, in any format and with any strides.

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "experts/matrices.h"

namespace moegraph::detail {

// Uninitialised floats that start on a cache line. Up to kInline lie within the object, on the
// stack. That spares a decoding step malloc, which is slow once the weights have emptied the cache.
template <int kInline>
class Scratch {
 public:
  explicit Scratch(std::int64_t size) {
    const auto lines = ceil_div<std::int64_t>(size, 16);
    if (lines > std::ssize(own_)) heap_ = std::make_unique_for_overwrite<Line[]>(lines);
    first_ = reinterpret_cast<float*>(heap_ ? heap_.get() : own_.data());
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  float* at(std::int64_t index) const { return first_ + index; }

 private:
  struct alignas(64) Line {
    std::array<float, 16> floats;
  };
  float* first_;
  std::unique_ptr<Line[]> heap_;  // NOLINT(*-avoid-c-arrays)
  std::array<Line, kInline / 16> own_;
};

// The floats that an input of these matrices takes as RowProduct wants it.
inline std::int64_t arranged_size(const Matrices& matrices) {
  return round_up(matrices.inputs, per_word(matrices.format) * kPartialSums);
}

// Writes a row of `x` to `target` in that way. `scratch` is as long.
void arrange(const Matrices& matrices, const AnyStrided& x, std::int64_t row, float* scratch,
             float* target);

// For one projection, on one thread.
class Multiplier {
 public:
  static constexpr int kMostOutputs = 1024;  // that a job should have, to bound the scratch memory

  // The pairs of one expert, and a run of its outputs.
  struct Job {
    int expert;
    int first_output;
    int outputs;
    std::span<const float* const> inputs;  // as RowProduct wants them
    std::span<float*> sums;                // for each input, `outputs` of them
    int next_expert = -1;                  // of this matrix's next job, which has the same outputs
    const char* next_weights = nullptr;    // only to prefetch: this thread's next, of any matrix
  };

  explicit Multiplier(const Matrices& matrices);

  void run(const Job& job);

 private:
  void by_rows(const Job& job);
  void by_columns(const Job& job);
  std::span<const char> scales_after(const Job& job, int done) const;

  const Matrices& m_;
  int outputs_per_call_;
  std::unique_ptr<float[]> scales_;  // NOLINT(*-avoid-c-arrays): a vector would clear them
  std::vector<int> block_of_word_;
  std::vector<float> partial_sums_;
};

}  // namespace moegraph::detail
