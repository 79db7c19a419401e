#pragma once

// A checked call of sample or filter_logits, or the draw of verify.

#include <cstdint>
#include <type_traits>

#include "common/row_mask.h"
#include "history/params.h"
#include "moegraph/detail/strided.h"
#include "moegraph/sample.h"

namespace moegraph::detail {

template <class T>
struct PerRow {
  T scalar{};
  AnyStrided tensor;

  MOEGRAPH_HD T operator()(std::int64_t row) const {
    if (!tensor) return scalar;
    if constexpr (std::is_floating_point_v<T>) {
      return tensor.real(row);
    } else {
      return tensor.integer(row);
    }
  }
};

struct BiasView {
  AnyStrided ids, values;
  int width = 0;
};

// int32 or int64 [T]. AnyStrided would take twice the instructions.
class SignedColumn {
 public:
  SignedColumn() = default;
  explicit SignedColumn(const TensorView& view)
      : data_(static_cast<const char*>(view.data)),
        step_(view.strides[0] * size_of(view.dtype)),
        is_wide_(view.dtype == DType::kInt64) {}

  MOEGRAPH_HD explicit operator bool() const { return data_ != nullptr; }
  MOEGRAPH_HD std::int64_t operator()(unsigned row) const {
    const char* at = data_ + row * step_;
    return is_wide_ ? *reinterpret_cast<const std::int64_t*>(at)
                    : *reinterpret_cast<const std::int32_t*>(at);
  }

 private:
  const char* data_ = nullptr;
  std::int64_t step_ = 0;
  bool is_wide_ = false;
};

struct DraftTree {
  static constexpr int kFirst = -1;  // the row opens a request
  static constexpr int kNone = -2;

  SignedColumn tokens, parents;

  // An earlier row, kFirst or kNone. No parent becomes an index without passing here.
  MOEGRAPH_HD int parent_of(unsigned row) const {
    const std::int64_t parent = parents(row);
    return static_cast<std::uint64_t>(parent) + 1 <= row ? static_cast<int>(parent) : kNone;
  }
};

struct SampleParams {
  int vocabulary;
  TopPOver top_p_over;
  bool filters_only;  // this is filter_logits
  bool is_scored;     // with logprobs
  bool needs_last;    // of the ranks that the filters keep
  bool has_edits;     // see edits.h
  bool writes_kept;
  int top_count;
  std::int64_t rows;
  AnyStrided logits;
  PerRow<float> temperature, top_p, min_p;
  PerRow<std::int64_t> top_k;
  Strided<const std::uint32_t> allowed;
  HistoryView history;
  PerRow<float> repetition_penalty, frequency_penalty, presence_penalty;

  // For sample. Between what a kernel reads first, the outputs cost it no further wait.
  PerRow<std::int64_t> seeds;
  Strided<std::int64_t> tokens;
  Strided<Status> status;
  PerRow<std::int64_t> positions;
  RowMask mask;
  Strided<float> logprobs;
  LogprobsOf logprobs_of;

  // What few calls have.
  BiasView bias;
  DraftTree drafts;  // only if a penalty can count them
  Strided<std::int64_t> top_ids;
  Strided<float> top_logprobs;
  Strided<std::uint32_t> kept;

  // For filter_logits.
  AnyStrided filtered;
  std::int64_t columns;

  MOEGRAPH_HD bool may_adjust() const {
    return allowed.data != nullptr || history.size > 0 || has_edits;
  }
};

SampleParams check_sample(const Checker& check, const TensorView& logits,
                          const SampleOptions& options, const Samples& out);

void run_on_cpu(const SampleParams& params, const Threads& threads);
void run_on_gpu(const SampleParams& params, Stream stream);

}  // namespace moegraph::detail
