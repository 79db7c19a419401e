#pragma once

// Reading a row of logits. A warp holds a tile, and each lane a run of it.
//
// A reader has fetch(token, wanted), which starts the loads of a run, and open(), which waits for
// them. A run that is not wanted is -Inf, and none past the row may be. What a reader opens has
// values(), and peak(), which is NaN if one of them is.

#include <array>
#include <bit>
#include <cstdint>

#include "common/packed.cuh"
#include "sample/adjust.h"
#include "sample/cuda/edits.cuh"
#include "sample/cuda/shared.cuh"
#include "sample/race.h"

namespace moegraph::detail {

inline constexpr int kRunSize = kTileSize / kWarpSize;
using Run = std::array<float, kRunSize>;
using PackedRun = Packed<kRunSize>;

static_assert(kTokensPerWord % kRunSize == 0, "a run lies within one word of a mask");

MOEGRAPH_DEVICE PackedRun minus_infinities(DType dtype) {
  const std::uint32_t word = dtype == DType::kFloat32   ? 0xFF800000U
                             : dtype == DType::kFloat16 ? 0xFC00FC00U
                                                        : 0xFF80FF80U;
  return {{{word, word, word, word}}, {{word, word, word, word}}};
}

// Reads a row of whole, aligned runs that need nothing but unpacking.
template <DType Type>
struct PlainReader {
  static constexpr bool kWide = Type == DType::kFloat32;
  using Fetched = PackedRun;

  struct Opened {
    PackedRun packed;

    MOEGRAPH_DEVICE Run values() const { return packed.unpack(Type); }
    MOEGRAPH_DEVICE float peak() const { return packed.template peak_or_nan<Type>(); }
  };

  const char* data;
  int tokens;

  MOEGRAPH_DEVICE int size() const { return tokens; }
  MOEGRAPH_DEVICE PackedRun fetch(int token, bool wanted) const {
    PackedRun run = minus_infinities(Type);
    if (wanted) run.load(data + std::int64_t{token} * (kWide ? 4 : 2), kWide, 0);
    return run;
  }
  MOEGRAPH_DEVICE Opened open(const PackedRun& run, int /*token*/) const { return {run}; }
};

struct OpenRun {
  Run run;

  MOEGRAPH_DEVICE Run values() const { return run; }
  MOEGRAPH_DEVICE float peak() const {
    return std::bit_cast<PackedRun>(run).peak_or_nan<DType::kFloat32>();
  }
};

MOEGRAPH_OUT_OF_LINE static float call_penalized(float logit, int token) {
  return shared().settings.adjuster.penalized(logit, token);
}

MOEGRAPH_DEVICE void adjust(Run& run, int token, Adjuster::Changes changes, bool has_edits) {
  MOEGRAPH_UNROLL
  for (int i = 0; i < kRunSize; ++i) run[i] = (changes.banned >> i & 1U) != 0 ? -kInfinity : run[i];
  // One branch passes over both.
  if ((changes.seen % (1U << kRunSize) | (has_edits ? 1U : 0U)) == 0) return;
  MOEGRAPH_NO_UNROLL
  for (unsigned seen = changes.seen % (1U << kRunSize); seen != 0; seen &= seen - 1) {
    const int bit = lowest_bit(seen);
    const float logit = call_penalized(select(run, bit), token + bit);
    MOEGRAPH_UNROLL
    for (int i = 0; i < kRunSize; ++i) run[i] = i == bit ? logit : run[i];
  }
  if (has_edits && first_edit_near(token) != Edit::kEnd) run = with_edits(run, token);
}

// The same with edits, or a contiguous mask or history, of which a run has one byte.
template <DType Type>
struct AdjustingReader {
  struct Fetched {
    PackedRun logits;
    std::uint32_t allowed, seen;
  };

  PlainReader<Type> plain;
  const std::uint8_t* allowed;  // either may be null
  const std::uint8_t* seen;
  bool has_edits;

  MOEGRAPH_DEVICE int size() const { return plain.size(); }
  MOEGRAPH_DEVICE Fetched fetch(int token, bool wanted) const {
    return {plain.fetch(token, wanted), wanted && allowed != nullptr ? allowed[token >> 3] : ~0U,
            wanted && seen != nullptr ? seen[token >> 3] : 0U};
  }
  MOEGRAPH_DEVICE OpenRun open(const Fetched& fetched, int token) const {
    Run run = fetched.logits.unpack(Type);
    adjust(run, token, {~fetched.allowed, fetched.seen}, has_edits);
    return {run};
  }
};

// A row of any dtype and stride as the passes see it: after its mask, bias and penalties, and -Inf
// past the vocabulary. It is the reader for all rows that are not plain.
class Logits {
 public:
  struct Fetched {
    PackedRun logits;
    Adjuster::Words words;
  };

  MOEGRAPH_DEVICE Logits(const SampleParams& params, int row)
      : p_(&params),
        row_(row),
        size_(params.vocabulary),
        dtype_(static_cast<int>(params.logits.dtype)) {
    data_ = params.logits.layout.data + row * params.logits.layout.row_stride * (is_wide() ? 4 : 2);
    const bool aligned = reinterpret_cast<std::uintptr_t>(data_) % alignof(PackedRun) == 0;
    dense_ = params.logits.layout.column_stride == 1 && aligned ? size_ & -kRunSize : 0;
  }

  MOEGRAPH_DEVICE const SampleParams& params() const { return *p_; }
  MOEGRAPH_DEVICE int row() const { return row_; }
  MOEGRAPH_DEVICE int size() const { return size_; }
  MOEGRAPH_DEVICE int tiles() const { return tiles_of(size_); }

  MOEGRAPH_DEVICE void set_adjusted(bool adjusted) {
    care_ = adjusted && (p_->has_edits || adjuster().changes_any()) ? kAdjusts : 0;
  }

  // If so, NaN reads as -Inf and +Inf is capped, so that no pass has to test for them.
  MOEGRAPH_DEVICE bool cleans() const { return (care_ & kCleans) != 0; }
  MOEGRAPH_DEVICE void set_cleans(bool cleans) {
    care_ = (care_ & kAdjusts) | (cleans ? kCleans : 0);
  }

  // Calls `visit` with the cheapest reader of this row.
  template <class Visit>
  MOEGRAPH_DEVICE void with_reader(const Visit& visit) const {
    if (care_ != 0 || dense_ != size_) return visit(*this);
    with_plain_reader(visit);
  }

  // The same for the first pass, which is worth three more instantiations.
  template <class Visit>
  MOEGRAPH_DEVICE void with_first_reader(const Visit& visit) const {
    if (dense_ != size_ || (adjusts() && !adjuster().is_contiguous())) return visit(*this);
    with_plain_reader([&]<DType Type>(PlainReader<Type> plain) {
      if (!adjusts()) return visit(plain);
      visit(AdjustingReader<Type>{plain, adjuster().allowed_bytes(), adjuster().seen_bytes(),
                                  p_->has_edits});
    });
  }

  MOEGRAPH_DEVICE Fetched fetch(int token, bool wanted) const {
    Fetched run{minus_infinities(dtype()), {}};
    if (!wanted) return run;
    if (token < dense_) {
      run.logits.load(data_, is_wide(), token);
    } else {
      run.logits = gather(data_, p_->logits.layout.column_stride, dtype(), token, size_ - token);
    }
    if (adjusts()) run.words = adjuster().words_at(token);
    return run;
  }

  MOEGRAPH_DEVICE OpenRun open(const Fetched& fetched, int token) const {
    Run run = fetched.logits.unpack(dtype());
    if (adjusts()) adjust(run, token, fetched.words.from(token), p_->has_edits);
    if (cleans()) {
      MOEGRAPH_UNROLL
      for (int i = 0; i < kRunSize; ++i) run[i] = cleaned(run[i]);
    }
    return {run};
  }

  // Of a token in the vocabulary.
  MOEGRAPH_DEVICE float at(int token) const {
    const std::int64_t offset = token * p_->logits.layout.column_stride;
    float logit = read_float(data_ + offset * (is_wide() ? 4 : 2), dtype());
    if (care_ == 0) return logit;
    if (adjusts()) {
      const Adjuster::Changes changes = adjuster().changes_from(token);
      if (changes.banned % 2 != 0) return -kInfinity;
      if (changes.seen % 2 != 0) logit = call_penalized(logit, token);
      if (p_->has_edits) logit = with_edits(std::array{logit}, token)[0];
    }
    return cleaned(logit);
  }

 private:
  static constexpr int kAdjusts = 1;
  static constexpr int kCleans = 2;

  template <class Visit>
  MOEGRAPH_DEVICE void with_plain_reader(const Visit& visit) const {
    if (dtype() == DType::kBFloat16) return visit(PlainReader<DType::kBFloat16>{data_, size_});
    if (is_wide()) return visit(PlainReader<DType::kFloat32>{data_, size_});
    visit(PlainReader<DType::kFloat16>{data_, size_});
  }

  MOEGRAPH_DEVICE DType dtype() const { return static_cast<DType>(dtype_); }
  MOEGRAPH_DEVICE bool is_wide() const { return dtype_ == static_cast<int>(DType::kFloat32); }
  MOEGRAPH_DEVICE bool adjusts() const { return (care_ & kAdjusts) != 0; }
  MOEGRAPH_DEVICE static const Adjuster& adjuster() { return shared().settings.adjuster; }
  MOEGRAPH_DEVICE static float cleaned(float logit) { return capped(larger(-kInfinity, logit)); }

  template <class T>
  MOEGRAPH_DEVICE static PackedRun gather_as(const char* data, std::int64_t stride, DType dtype,
                                             int token, int left) {
    auto elements =
        std::bit_cast<std::array<T, sizeof(PackedRun) / sizeof(T)>>(minus_infinities(dtype));
    const auto load = [&](std::int64_t step) {
      const T* first = reinterpret_cast<const T*>(data) + token * step;
      MOEGRAPH_UNROLL
      for (int i = 0; i < kRunSize; ++i) {
        if (i < left) elements[i] = read_input(first + i * step);
      }
    };
    stride == 1 ? load(1) : load(stride);
    return std::bit_cast<PackedRun>(elements);
  }

  // A run that is strided, misaligned or cut short: only the `left` tokens of the row are touched.
  // Inlined, its addresses would be hoisted out of the callers' loops and fill the registers.
  MOEGRAPH_OUT_OF_LINE static PackedRun gather(const char* data, std::int64_t stride, DType dtype,
                                               int token, int left) {
    if (dtype == DType::kFloat32) return gather_as<float>(data, stride, dtype, token, left);
    return gather_as<std::uint16_t>(data, stride, dtype, token, left);
  }

  const SampleParams* p_;
  const char* data_;
  int row_;
  int size_;
  int dtype_;  // a byte would be widened at each use
  int dense_;  // runs before it are loaded as vectors
  int care_ = 0;
};

}  // namespace moegraph::detail
